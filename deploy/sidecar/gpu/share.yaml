# Containers that name the same claim get the same card.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: model-server
spec:
  template:
    spec:
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: one-gpu
      initContainers:
        - name: tenside
          image: example.com/tenside:0.1.0-cuda
          env:
            # Tenside starts first, and by default would count on 80% of the card.
            - name: TENSIDE_DEVICE_MEMORY_LIMIT
              value: 4GiB
          resources:
            claims: [{name: gpu}]
      containers:
        - name: model-server
          resources:
            claims: [{name: gpu}]
