{{- if .Values.networkPolicy.enabled }}
{{- $namespace := list (dict "podSelector" dict) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "keyway.metadata" (list . "" dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "keyway.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: events}]
      {{- if or .Values.networkPolicy.eventsFrom (not .Values.ingress.enabled) }}
      from: {{ .Values.networkPolicy.eventsFrom | default $namespace | toJson }}
      {{- end }}
    - ports: [{port: admin}]
      from: {{ .Values.networkPolicy.adminFrom | default $namespace | toJson }}
    - ports: [{port: peers}]
      from:
        - podSelector:
            matchLabels: {{- include "keyway.selector" . | nindent 14 }}
{{- end }}
