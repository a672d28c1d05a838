# Kafka, Keyway, Prometheus and Grafana on loopback: docker compose -f examples/compose/compose.yaml up
services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
  topics:
    image: apache/kafka:4.4.0
    command: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:9092 --create --if-not-exists --topic orders --partitions 12
    depends_on: [kafka]
    restart: on-failure
  keyway:
    build: ../..
    read_only: true
    volumes: ["./keyway.yaml:/etc/keyway/keyway.yaml:ro"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    depends_on: [kafka]
    stop_grace_period: 20s
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../../helm/keyway/files/rules.yaml:/etc/prometheus/rules.yaml:ro
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./grafana-source.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/keyway.yaml:ro
      - ../../helm/keyway/files/dashboard.json:/var/lib/grafana/dashboards/keyway.json:ro
    ports: ["127.0.0.1:3000:3000"]
