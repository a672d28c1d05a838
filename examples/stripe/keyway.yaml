# Takes Stripe's webhooks to the topic `stripe`, where each object's events stay in the order in which they arrived
# and each event is written once. Give Stripe the URL https://YOUR_HOST/v1/topics/stripe/events.
listen: 127.0.0.1:8080
admin_listen: 127.0.0.1:8081
kafka:
  brokers: ["${KAFKA_BROKERS}"]
auth:
  webhooks:
    - name: stripe
      scheme: stripe
      secret: ${STRIPE_WEBHOOK_SECRET}
      topics: [stripe]
topics:
  stripe:
    partitions: 6
    # The payment, invoice or subscription that the event is about.
    key: "{/data/object/id|/id}"
    # A few events, such as balance.available, are about no object.
    on_invalid: {dead_letter: stripe-other}
    delivery: exactly_once
    id: "{/id}"
    # Stripe retries for three days, and `pending_webhooks` can change in between.
    window: 72h
    on_id_conflict: keep_first
