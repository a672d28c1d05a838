{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "keyway.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "keyway.metadata" (list . "" dict) | nindent 2 }}
data:
  {{- range list "token" "peers" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
