# The sidecar and the model server on one GPU. It needs Kubernetes 1.34 and NVIDIA's DRA driver.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu, claim.yaml]
patches:
  - path: share.yaml
