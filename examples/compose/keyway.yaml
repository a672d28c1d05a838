listen: 0.0.0.0:8080
admin_listen: 0.0.0.0:8081
# The ports are published on the host's loopback only.
auth: none
kafka:
  brokers: [kafka:9092]
topics:
  orders:
    partitions: 12
    key: "{/order_id}"
