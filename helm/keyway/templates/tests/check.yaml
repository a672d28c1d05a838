# Its labels differ from the gateway's, so that no Service sends it traffic.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "keyway.name" . }}-check
  labels: {{ .Values.commonLabels | default dict | toJson }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "keyway.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: check
      args: [check, --config, /etc/keyway/keyway.yaml]
      {{- include "keyway.container" . | nindent 6 }}
