listen: 127.0.0.1:28480
admin_listen: 127.0.0.1:28481
shutdown_delay: 0s
kafka:
  brokers: ["${BROKERS}"]
topics:
  # Three entrances, each of which gives every table a topic of its own.
  debezium:
    format: debezium
    destination: "debezium_{cdc:table}"
    cdc: {ddl: skip, tables: {"shop.*": {columns: [id]}}}
  canal:
    format: canal
    destination: "canal_{cdc:table}"
    cdc: {ddl: skip}
  scattered:
    format: debezium
    destination: "scattered_{cdc:table}"
    cdc: {ddl: skip, unknown_table: table}
  # Without regard for its rows, to show that the check can fail.
  "scattered_*": {partitions: 12, routing: {policy: round_robin}, create: {replicas: 3}}
  "*": {partitions: 12, create: {replicas: 3}}
