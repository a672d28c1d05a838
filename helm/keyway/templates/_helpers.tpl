{{- define "keyway.name" -}}
{{- $made := ternary .Release.Name (printf "%s-keyway" .Release.Name) (contains "keyway" .Release.Name) -}}
{{- .Values.fullnameOverride | default $made | trunc 52 | trimSuffix "-" -}}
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
{{- with omit (.Values.commonLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
{{ toYaml . }}
{{- end }}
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
{{- range $name, $topic := $config.topics -}}
{{- if kindIs "invalid" $topic -}}
{{- $_ := unset $config.topics $name -}}
{{- end -}}
{{- end -}}
{{- if not $config.topics -}}
{{- $_ := set $config "topics" (dict "events" (dict "partitions" 12)) -}}
{{- end -}}
{{- if not (kindIs "string" $config.fleet) -}}
{{- $topic := printf "keyway.fleet.%s.%s" .Release.Namespace (include "keyway.name" .) -}}
{{- $_ := set $config "fleet" (mustMerge ($config.fleet | default dict) (dict "topic" $topic)) -}}
{{- end -}}
{{- omit $config "topics" | toYaml }}
topics:
{{- range $name := concat (.Values.patternOrder | default list) (keys $config.topics | sortAlpha) | uniq -}}
{{- if not (hasKey $config.topics $name) -}}
{{- fail (printf "patternOrder names %s, which is not under config.topics" $name) -}}
{{- end -}}
{{- pick $config.topics $name | toYaml | nindent 2 -}}
{{- end -}}
{{- end }}

{{/* The operands under a part of the configuration that Helm may have changed, one path on each line. Takes the part and its path. */}}
{{- define "keyway.unquotedIn" -}}
{{- $part := index . 0 -}}
{{- $path := index . 1 -}}
{{- if or (kindIs "map" $part) (kindIs "slice" $part) -}}
{{- range $name, $inner := $part -}}
{{- include "keyway.unquotedIn" (list $inner (printf "%s.%v" $path $name)) -}}
{{- end -}}
{{- else if not (kindIs "string" $part) -}}
{{- $isText := regexMatch "\\.(equals|prefix|regex|in\\.[0-9]+)$" $path -}}
{{- $isRounded := and (regexMatch "\\.range\\.(min|max)$" $path) (kindIs "float64" $part) (ge (maxf $part (mulf $part -1)) 9007199254740992.0) -}}
{{- if or $isText $isRounded -}}
{{- printf "\n  %s" $path -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "keyway.unquoted" -}}
{{- $paths := "" -}}
{{- range $name, $topic := .Values.config.topics -}}
{{- $paths = print $paths (include "keyway.unquotedIn" (list ($topic | default dict).routing (printf "config.topics.%s.routing" $name))) -}}
{{- end -}}
{{- if $paths -}}
Helm reads 007 as 7 and no as false, and rounds long numbers, which would send keys to other partitions. Put these in quotes. For a running release, quote the value that its ConfigMap shows:{{ $paths }}
{{- end -}}
{{- end }}

{{- define "keyway.bytes" -}}
{{- $text := ternary . (int64 . | toString) (kindIs "string" .) -}}
{{- mul (regexFind "^[0-9]+" $text | int64) (get (dict "" 1 "KiB" 1024 "MiB" 1048576 "GiB" 1073741824) (regexFind "[A-Za-z]*$" $text)) -}}
{{- end }}

{{- define "keyway.seconds" -}}
{{- div (add 999 (mul (regexFind "^[0-9]+" . | int64) (get (dict "ms" 1 "s" 1000 "m" 60000) (regexFind "[a-z]+$" .)))) 1000 -}}
{{- end }}

{{/* The budget and 128 MiB for the program, and 64 MiB for the schemas that callers name. A window counts twice, since the ids of moved keys can take a further `window_memory`. */}}
{{- define "keyway.memory" -}}
{{- $bytes := add (include "keyway.bytes" .Values.config.limits.memory) 134217728 -}}
{{- if .Values.config.schema_registry -}}
{{- $bytes = add $bytes 67108864 -}}
{{- end -}}
{{- range .Values.config.topics -}}
{{- if and . (or .order_by (eq (.delivery | default "") "exactly_once")) -}}
{{- $bytes = add $bytes (mul 2 (include "keyway.bytes" (.window_memory | default "128MiB"))) -}}
{{- end -}}
{{- end -}}
{{- div $bytes 1048576 }}Mi
{{- end }}

{{- define "keyway.serviceAccount" -}}
{{- with .Values.serviceAccount -}}
{{- .name | default (ternary (include "keyway.name" $) "" (.create | default false)) -}}
{{- end -}}
{{- end }}

{{/* What the pods of the gateway and of its test share. */}}
{{- define "keyway.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with include "keyway.serviceAccount" . }}
serviceAccountName: {{ . }}
{{- end }}
{{- /* `helm upgrade --reuse-values` brings no new defaults, and a pod must not lose its limits by that. */}}
securityContext: {{ .Values.podSecurityContext | default ("{runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}" | fromYaml) | toJson }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
volumes:
  - name: config
    configMap: {name: {{ .Values.existingConfigMap | default (include "keyway.name" .) }}}
  - name: own
    secret: {secretName: {{ .Values.existingSecret | default (include "keyway.name" .) }}, defaultMode: 288}
  {{- range $index, $name := .Values.secrets }}
  - name: secret-{{ $index }}
    secret: {secretName: {{ $name }}, defaultMode: 288}
  {{- end }}
  {{- with .Values.extraVolumes }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* Nothing is mounted with subPath, which would keep changes from reaching the pod. */}}
{{- define "keyway.container" -}}
{{- if .Values.image.digest -}}
image: {{ printf "%s@%s" .Values.image.repository .Values.image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- with .Values.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with .Values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
volumeMounts:
  - {name: config, mountPath: /etc/keyway, readOnly: true}
  - {name: own, mountPath: /etc/keyway-own, readOnly: true}
  {{- range $index, $name := .Values.secrets }}
  - {name: secret-{{ $index }}, mountPath: /etc/keyway-secrets/{{ $name }}, readOnly: true}
  {{- end }}
  {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
