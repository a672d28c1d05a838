apiVersion: v1
kind: Service
metadata:
  {{- include "keyway.metadata" (list . "" dict) | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{- include "keyway.selector" . | nindent 4 }}
  ports:
    - {name: events, port: {{ .Values.service.port }}, targetPort: events}
---
# A Service of its own, so that no load balancer or Ingress can expose the admin port.
apiVersion: v1
kind: Service
metadata: {{- include "keyway.metadata" (list . "-admin" (dict "app.kubernetes.io/component" "admin")) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "keyway.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 8081, targetPort: admin}
