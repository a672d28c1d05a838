kafka: {brokers: [127.0.0.1:1]}
topics:
  hash: {partitions: 12}
  template: {partitions: 12, key: "{/a}.{/b}"}
  regex: {partitions: 12, key_regex: "^(\\w+)"}
  json-keys: {partitions: 12, key_encoding: json, keyless: round_robin, allow_partition: true}
  crc32: {partitions: 12, routing: {hash: crc32}}
  pinned: {routing: {policy: pinned, partition: 3}}
  round-robin: {routing: {policy: round_robin}}
  once: {partitions: 12, delivery: exactly_once, order_by: {field: /v, unknown_key: accept}}
  canal: {partitions: 12, format: canal, cdc: {key: table, ddl: broadcast}}
  maxwell: {partitions: 12, format: maxwell, cdc: {unknown_table: table, ddl: skip}}
  debezium:
    partitions: 12
    format: debezium
    cdc: {tables: {shop.orders: {columns: [id]}, shop.lines: {key: "shop.orders.{/order_id}"}}}
  rules:
    partitions: 12
    key: "{/merchant}"
    routing:
      policy: rules
      rules:
        - {name: whale, when: {field: /merchant, in: [m-1, m-7]}, partition: 0}
        - {when: {any: [{key: {prefix: eu-}}, {not: {key: {regex: "^m"}}}]}, partitions: [1, 2, 3]}
        - {lookup: keys.csv}
      otherwise: {partitions: [4, 5, 6]}
