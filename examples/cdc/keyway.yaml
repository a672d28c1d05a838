listen: 127.0.0.1:28480
admin_listen: 127.0.0.1:28481
shutdown_delay: 0s
kafka:
  brokers: ["${BROKERS}"]
topics:
  # Debezium's messages do not name their key columns.
  debezium:
    partitions: 12
    format: debezium
    cdc: {ddl: skip, tables: {shop.products: {columns: [id]}}}
  canal:
    partitions: 12
    format: canal
    cdc: {ddl: skip}
  # The same stream without regard for its rows, to show that the check can fail.
  scattered:
    format: debezium
    cdc: {ddl: skip, unknown_table: table}
    routing: {policy: round_robin}
