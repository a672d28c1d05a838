{{- define "keyway.name" -}}
{{- ternary .Release.Name (printf "%s-keyway" .Release.Name) (contains "keyway" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "keyway.selector" -}}
app.kubernetes.io/name: keyway
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "keyway.labels" -}}
{{ include "keyway.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* An object's name and labels. Takes the root, a suffix and more labels. */}}
{{- define "keyway.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "keyway.name" $root }}{{ index . 1 }}
labels: {{- mustMerge (include "keyway.labels" $root | fromYaml) (index . 2) | toYaml | nindent 2 }}
{{- end }}

{{- define "keyway.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $own := "${file:/etc/keyway-own/%s}" -}}
{{- $peers := dict "listen" "0.0.0.0:8082" "advertise" "${POD_IP}:8082" "secret" (printf $own "peers") -}}
{{- $config = mustMerge $config (dict "listen" "0.0.0.0:8080" "admin_listen" "0.0.0.0:8081" "peers" $peers) -}}
{{- if not $config.auth -}}
{{- $_ := set $config "auth" (dict "tokens" (list (dict "name" "default" "token" (printf $own "token") "topics" (list "*") "admin" true))) -}}
{{- end -}}
{{- if not $config.topics -}}
{{- $_ := set $config "topics" (dict "events" (dict "partitions" 12)) -}}
{{- end -}}
{{- $hasFleet := hasKey $config "fleet" -}}
{{- range $config.topics -}}
{{- $hasFleet = or $hasFleet (hasKey (. | default dict) "moves") -}}
{{- end -}}
{{- if $hasFleet -}}
{{- $topic := printf "keyway.fleet.%s.%s" .Release.Namespace (include "keyway.name" .) -}}
{{- $_ := set $config "fleet" (mustMerge ($config.fleet | default dict) (dict "topic" $topic)) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}

{{- define "keyway.bytes" -}}
{{- $text := ternary . (int64 . | toString) (kindIs "string" .) -}}
{{- mul (regexFind "^[0-9]+" $text | int64) (get (dict "" 1 "KiB" 1024 "MiB" 1048576 "GiB" 1073741824) (regexFind "[A-Za-z]*$" $text)) -}}
{{- end }}

{{- define "keyway.seconds" -}}
{{- div (add 999 (mul (regexFind "^[0-9]+" . | int64) (get (dict "ms" 1 "s" 1000 "m" 60000) (regexFind "[a-z]+$" .)))) 1000 -}}
{{- end }}

{{/* The budget and 128 MiB for the program. A window counts twice, since taking over a peer's partitions can take it past `window_memory`. */}}
{{- define "keyway.memory" -}}
{{- $bytes := add (include "keyway.bytes" .Values.config.limits.memory) 134217728 -}}
{{- range .Values.config.topics -}}
{{- if or .order_by (eq (.delivery | default "") "exactly_once") -}}
{{- $bytes = add $bytes (mul 2 (include "keyway.bytes" (.window_memory | default "128MiB"))) -}}
{{- end -}}
{{- end -}}
{{- div $bytes 1048576 }}Mi
{{- end }}

{{/* What the pods of the gateway and of its test share. */}}
{{- define "keyway.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
volumes:
  - name: config
    configMap: {name: {{ include "keyway.name" . }}}
  - name: own
    secret: {secretName: {{ .Values.existingSecret | default (include "keyway.name" .) }}, defaultMode: 288}
  {{- range $index, $name := .Values.secrets }}
  - name: secret-{{ $index }}
    secret: {secretName: {{ $name }}, defaultMode: 288}
  {{- end }}
{{- end }}

{{/* Nothing is mounted with subPath, which would keep changes from reaching the pod. */}}
{{- define "keyway.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- with .Values.env }}{{ toYaml . | nindent 2 }}{{ end }}
volumeMounts:
  - {name: config, mountPath: /etc/keyway, readOnly: true}
  - {name: own, mountPath: /etc/keyway-own, readOnly: true}
  {{- range $index, $name := .Values.secrets }}
  - {name: secret-{{ $index }}, mountPath: /etc/keyway-secrets/{{ $name }}, readOnly: true}
  {{- end }}
{{- end }}
