# A secured deployment of three replicas or more. docs/deployment.md shows how to make its three Secrets.
secrets: [keyway-callers, keyway-kafka, keyway-tls]

config:
  shutdown_delay: 10s
  limits:
    memory: 512MiB
  auth:
    tokens:
      - name: shop
        token: ${file:/etc/keyway-secrets/keyway-callers/shop}
        topics: [orders, ledger]
      - name: operator
        token: ${file:/etc/keyway-secrets/keyway-callers/operator}
        admin: true
  tls:
    cert: /etc/keyway-secrets/keyway-tls/tls.crt
    key: /etc/keyway-secrets/keyway-tls/tls.key
  kafka:
    brokers: [kafka:9093]
    compression: lz4
    properties:
      security.protocol: SASL_SSL
      ssl.ca.location: /etc/keyway-secrets/keyway-kafka/ca.crt
      sasl.mechanism: SCRAM-SHA-512
      sasl.username: gateway
      sasl.password: ${file:/etc/keyway-secrets/keyway-kafka/password}
  # These two are examples. Remove them in your own values with `orders: null` and `ledger: null`.
  topics:
    orders:
      partitions: 12
      key: "{/order_id}"
    ledger:
      partitions: 12
      key: "{/account}"
      delivery: exactly_once
      id: "{/event_id}"

resources:
  requests:
    cpu: "1"

autoscaling:
  enabled: true

networkPolicy:
  enabled: true
  adminFrom:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

serviceMonitor:
  enabled: true

prometheusRule:
  enabled: true

dashboard:
  enabled: true
