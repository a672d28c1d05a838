{{- if not .Values.existingConfigMap }}
{{- /* A running release keeps its values as Helm has read them so far, or its keys would move. */}}
{{- $unquoted := include "keyway.unquoted" . }}
{{- if and $unquoted (not .Release.IsUpgrade) }}
{{- fail $unquoted }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "keyway.metadata" (list . "" dict) | nindent 2 }}
data: {{- mustMerge (dict "keyway.yaml" (include "keyway.config" .)) .Values.files | toYaml | nindent 2 }}
{{- end }}
