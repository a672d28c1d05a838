{{- if not .Values.existingConfigMap }}
{{- with include "keyway.unquoted" . }}
{{- fail . }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "keyway.metadata" (list . "" dict) | nindent 2 }}
data: {{- mustMerge (dict "keyway.yaml" (include "keyway.config" .)) .Values.files | toYaml | nindent 2 }}
{{- end }}
