replicas: 2

# The objects' name, in place of one made from the release's. It also names the fleet topic.
fullnameOverride: ""
# Labels for every object and pod.
commonLabels: {}

image:
  # Name the registry that you have pushed the image to.
  repository: keyway
  # The chart's appVersion when empty.
  tag: ""
  # Such as sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Keyway's configuration file, as in docs/configuration.md. The chart sets `listen`, `admin_listen` and `peers`.
# It also gives the release a fleet topic of its own, unless you name one or say `fleet: none`.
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
  # With none, the chart serves one topic, `events`, of 12 partitions. A topic that is set to null is left out.
  topics: {}

# Helm sorts `topics` by name, and the first pattern that matches wins. These patterns come first, in this order.
patternOrder: []

# A ConfigMap of your own with the key `keyway.yaml`, in place of `config` and `files`. Its file must listen on
# ports 8080, 8081 and 8082. The pod's memory, grace period and probes are still derived from `config`.
existingConfigMap: ""

# Files beside the configuration, such as lookup tables, by name.
files: {}

# Existing Secrets. Each is mounted at /etc/keyway-secrets/NAME/, for `${file:...}` and `tls`.
secrets: []

# An existing Secret with the keys `token` and `peers`, in place of the one that the chart makes.
# Tools that render without a cluster, such as Argo CD, need it: they would make a new one each time.
existingSecret: ""

env: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []

serviceAccount:
  create: false
  # The objects' name if `create` is set, and otherwise the namespace's default account.
  name: ""
  # Such as eks.amazonaws.com/role-arn, for `kafka.aws_iam`.
  annotations: {}

# Set a field to null to leave it to the cluster, as OpenShift wants for the three ids.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

resources:
  # The memory request and limit are derived from `limits.memory` and each topic's `window_memory`, unless set.
  requests:
    cpu: 250m
  limits: {}

service:
  type: ClusterIP
  port: 8080
  annotations: {}
  loadBalancerSourceRanges: []

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# When empty, pods are spread over zones and nodes where that is possible.
topologySpreadConstraints: []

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
  # With an Ingress, an empty `eventsFrom` lets in everyone, since its controller may run anywhere.
  eventsFrom: []
  adminFrom: []

autoscaling:
  enabled: false
  minReplicas: 3
  maxReplicas: 10
  targetCpuPercent: 70
  behavior: {}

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
