{{- $part := list . "proxy" }}
{{- $configuration := tpl (.Files.Get "haproxy.cfg") . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-proxy
  labels: {{- include "tenside.labels" $part | nindent 4 }}
data:
  haproxy.cfg: | {{- $configuration | nindent 4 }}
  unreachable.http: "HTTP/1.1 200 OK\r\n\
    content-type: application/grpc\r\n\
    content-length: 0\r\n\
    grpc-status: 14\r\n\
    grpc-message: the proxy cannot reach a replica for this call; a session is lost if its replica has stopped\r\n\
    tenside-reason: REPLICA_UNREACHABLE\r\n\r\n"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-proxy
  labels: {{- include "tenside.labels" $part | nindent 4 }}
spec:
  replicas: {{ int .Values.proxy.replicas }}
  selector:
    matchLabels: {{- include "tenside.labels" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tenside.labels" $part | nindent 8 }}
      annotations:
        {{- include "tenside.scrape" . | nindent 8 }}
        checksum/configuration: {{ sha256sum $configuration | quote }}
    spec:
      {{- include "tenside.pod" $part | nindent 6 }}
      containers:
        - name: haproxy
          image: {{ .Values.proxy.image | quote }}
          command: [haproxy, -db, -f, /etc/tenside/proxy/haproxy.cfg]
          resources: {{ toJson .Values.proxy.resources }}
          {{- /* Once started it stays in the Service, for sessions, even when every replica drains. */}}
          {{- include "tenside.container" "/livez" | nindent 10 }}
          # The Service stops sending connections here before the image's soft stop begins.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: configuration, mountPath: /etc/tenside/proxy, readOnly: true}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/tenside/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: configuration
          configMap: {name: {{ .Release.Name }}-proxy}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
# What clients call.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tenside.labels" $part | nindent 4 }}
spec:
  type: {{ .Values.proxy.serviceType }}
  selector: {{- include "tenside.labels" $part | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
