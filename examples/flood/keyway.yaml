# Two topics that differ only in `pace`. flood.py fills in the variables.
listen: 127.0.0.1:18480
admin_listen: 127.0.0.1:18481
shutdown_delay: 0s
kafka:
  brokers: ["${BROKER}"]
topics:
  flood-plain-*:
    partitions: 1
    key: "{/tenant}.{/order}"
  flood-paced-*:
    partitions: 1
    key: "{/tenant}.{/order}"
    pace: {by: "{/tenant}", rate: 100}
