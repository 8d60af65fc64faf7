# The sidecar and the model server on one GPU. It needs Kubernetes 1.34 and NVIDIA's DRA driver.
# The older device plugin gives each container a card of its own. With its time-slicing they may share
# one, but only on a node with one GPU is that sure.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu, claim.yaml]
patches:
  - path: share.yaml
