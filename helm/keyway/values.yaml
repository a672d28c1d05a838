replicas: 2

image:
  # Build it from the repository's Dockerfile, and name your registry here.
  repository: keyway
  # The chart's appVersion when empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Keyway's configuration file, as in docs/configuration.md. The chart sets `listen`, `admin_listen` and `peers`.
# It sets `fleet` too, with a topic of the release's own, once any topic has `moves` or you add `fleet: {}`.
# Changes reach running pods by a reload; only settings that need a restart roll them.
config:
  # Without `auth`, the chart makes a token for all topics, and keeps it in its Secret.
  request_timeout: 10s
  shutdown_delay: 5s
  limits:
    memory: 256MiB
  log:
    format: json
  kafka:
    brokers: [kafka:9092]
  # With none, the chart serves one topic, `events`, of 12 partitions.
  topics: {}

# Files beside the configuration, such as lookup tables, by name.
files: {}

# Existing Secrets. Each is mounted at /etc/keyway-secrets/NAME/, for `${file:...}` and `tls`.
secrets: []

# An existing Secret with the keys `token` and `peers`, in place of the one that the chart makes.
# Tools that render without a cluster, such as Argo CD, need it: they would make a new one each time.
existingSecret: ""

env: []

resources:
  # The memory request and limit are derived from `limits.memory` and each topic's `window_memory`, unless set.
  requests:
    cpu: 250m
  limits: {}

service:
  type: ClusterIP
  port: 8080
  annotations: {}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

# Only the events port goes through it.
ingress:
  enabled: false
  className: ""
  annotations: {}
  host: ""
  tlsSecret: ""

networkPolicy:
  enabled: false
  # Who may reach each port, as NetworkPolicy peers. An empty list lets in the release's namespace.
  eventsFrom: []
  adminFrom: []

autoscaling:
  enabled: false
  minReplicas: 3
  maxReplicas: 10
  targetCpuPercent: 70

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # Used with `config.admin_tls`.
  tlsConfig: {}

prometheusRule:
  enabled: false
  labels: {}
  # Where docs/runbook.md is published; alerts link to its sections.
  runbookUrl: docs/runbook.md

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
