{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "keyway.metadata" (list . "" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "keyway.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.config.admin_tls }}
      scheme: https
      tlsConfig: {{ toJson .Values.serviceMonitor.tlsConfig }}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "keyway.metadata" (list . "" .Values.prometheusRule.labels) | nindent 2 }}
spec: {{- .Files.Get "files/rules.yaml" | replace "docs/runbook.md" .Values.prometheusRule.runbookUrl | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "keyway.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  keyway.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
