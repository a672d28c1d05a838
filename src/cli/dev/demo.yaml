topics:
  orders:
    partitions: 12
    key: "{/order_id}"
  audit:
    routing: {policy: pinned, partition: 0}
  clicks:
    routing: {policy: round_robin}
  payments:
    partitions: 12
    key: "{/merchant}.{/payment/id}"
    routing:
      policy: rules
      rules:
        - {name: whale, when: {field: /merchant, in: [m-1, m-7]}, partition: 0}
        - {name: eu, when: {key: {prefix: "eu-"}}, partitions: [1, 2, 3]}
      otherwise: {partitions: [4, 5, 6, 7, 8, 9, 10, 11]}
  binlog:
    partitions: 12
    format: canal
  ledger:
    partitions: 12
    key: "{/account}"
    delivery: exactly_once
    id: "{/event_id}"
    order_by: {field: /version, contiguous: true, wait: 5s, unknown_key: accept}
  invoices:
    partitions: 12
    key: "{/invoice_id}"
    schema: {value: {}}
