{{- $config := .Values.config }}
{{- $memory := dict "memory" (include "keyway.memory" .) }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $config.admin_tls) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "keyway.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "keyway.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- mustMerge (include "keyway.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        # Only what cannot be reloaded causes a restart.
        checksum/restart: {{ concat (list $config.log $config.cors_origins $config.kafka.producers) (compact (list $config.fleet $config.kafka.owner_group)) | toJson | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "keyway.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add (include "keyway.seconds" $config.shutdown_delay) (include "keyway.seconds" $config.request_timeout) 5 }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- else }}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "keyway.selector" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      {{- range $name := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $name }}
      {{ $name }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: keyway
          args: [serve, --config, /etc/keyway/keyway.yaml]
          {{- include "keyway.container" . | nindent 10 }}
          ports:
            - {name: events, containerPort: 8080}
            - {name: admin, containerPort: 8081}
            - {name: peers, containerPort: 8082}
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
          resources:
            {{- $limits := mustMerge (deepCopy .Values.resources.limits) $memory }}
            requests: {{ mustMerge (deepCopy .Values.resources.requests) (pick $limits "memory") | toJson }}
            limits: {{ toJson $limits }}
