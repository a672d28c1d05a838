apiVersion: v1
kind: ConfigMap
metadata: {{- include "keyway.metadata" (list . "" dict) | nindent 2 }}
data: {{- mustMerge (dict "keyway.yaml" (include "keyway.config" .)) .Values.files | toYaml | nindent 2 }}
