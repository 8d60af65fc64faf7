# Tenside beside a model server. Put in your own two images, and your own claim for the models.
# Two servers cannot share a store. A StatefulSet gives each pod a claim of its own, and stops a pod
# before it starts that pod's replacement, which a Deployment's rolling update does not.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: model-server
spec:
  serviceName: model-server
  # Otherwise one pod that is not ready holds up the start of the others.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
  selector:
    matchLabels:
      app.kubernetes.io/name: model-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: model-server
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The model server stops first, and then Tenside, within this time for both.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        # One user for both containers, so that they share the socket and the scratch files.
        runAsUser: 65532
        runAsGroup: 65532
        # This lets them write to the store's claim.
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: tenside
          image: example.com/tenside:0.1.0
          # This makes it a sidecar: the model server starts once the startup probe has passed.
          restartPolicy: Always
          env:
            # Only this pod reaches these two, so it needs no tokens.
            - name: TENSIDE_LISTEN
              value: unix:///run/tenside/tenside.sock,127.0.0.1:50051
            # The kubelet and Prometheus come to the pod's address.
            - name: TENSIDE_MONITOR_LISTEN
              value: 0.0.0.0:9464
            - name: TENSIDE_VOLUME
              value: models=/models;scratch=/scratch,rw
            - name: TENSIDE_STORE
              value: /var/lib/tenside
            - name: TENSIDE_LOG_FORMAT
              value: json
          ports:
            - name: tenside-monitor
              containerPort: 9464
          # Ten minutes, for a preload and the store.
          startupProbe:
            httpGet: {path: /readyz, port: tenside-monitor}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: tenside-monitor}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: tenside-monitor}
            timeoutSeconds: 5
          # The server takes its threads from the CPU limit, and 80% of the memory limit.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /run/tenside}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /scratch}
            - {name: store, mountPath: /var/lib/tenside}
      containers:
        - name: model-server
          image: example.com/model-server:1
          env:
            - name: TENSIDE_SERVER
              value: unix:///run/tenside/tenside.sock
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /run/tenside}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - name: socket
          emptyDir: {}
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: scratch
          emptyDir: {sizeLimit: 10Gi}
