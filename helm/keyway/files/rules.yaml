# Prometheus rules for Keyway. Each deployment is told from the others by `namespace` and `job`.
groups:
  - name: keyway.records
    rules:
      - record: partition:keyway_events:rate5m
        expr: sum by (namespace, job, topic, partition) (rate(keyway_partition_events_total[5m]))
      - record: topic:keyway_events:rate5m
        expr: sum without (partition) (partition:keyway_events:rate5m)
      # No routing can do more for a key than give it a partition, so such a partition raises no alarm.
      - record: partition:keyway_shared_events:rate5m
        expr: partition:keyway_events:rate5m unless max by (namespace, job, topic, partition) (keyway_partition_isolated) == 1
      # Summed over replicas first: each replica can look skewed while the topic is not.
      - record: topic:keyway_partition_skew:ratio5m
        expr: >-
          max without (partition) (partition:keyway_shared_events:rate5m)
          / (sum without (partition) (partition:keyway_shared_events:rate5m) > 0)
          * (max by (namespace, job, topic) (keyway_reachable_partitions)
          - count without (partition) (partition:keyway_events:rate5m)
          + count without (partition) (partition:keyway_shared_events:rate5m))
      # Weighted by traffic, so that a nearly idle replica raises no alarm.
      - record: topic:keyway_hot_key:share
        expr: >-
          sum by (namespace, job, topic) (keyway_hot_key_share * sum without (partition) (rate(keyway_partition_events_total[5m])))
          / (topic:keyway_events:rate5m > 0)
      - record: instance:keyway_memory:utilisation
        expr: sum without (topic) (keyway_queued_bytes) / keyway_memory_limit_bytes
  - name: keyway.alerts
    rules:
      - alert: KeywayPartitionSkew
        expr: topic:keyway_partition_skew:ratio5m > 2 and topic:keyway_events:rate5m > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One partition of {{ $labels.topic }} takes over twice the mean.
          runbook_url: docs/runbook.md#partition-skew
      - alert: KeywayHotKey
        expr: >-
          topic:keyway_hot_key:share > 0.25 and topic:keyway_partition_skew:ratio5m > 1.5
          and topic:keyway_events:rate5m > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One key sends over a quarter of {{ $labels.topic }}.
          runbook_url: docs/runbook.md#hot-key
      - alert: KeywaySplitKeys
        expr: sum by (namespace, job, topic) (rate(keyway_split_keys_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Keys of {{ $labels.topic }} reach more than one partition.
          runbook_url: docs/runbook.md#split-keys
      - alert: KeywayPartitionDrift
        expr: max by (namespace, job, topic) (keyway_partition_count_drift) != 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: Kafka and the configuration differ on the partitions of {{ $labels.topic }}.
          runbook_url: docs/runbook.md#partition-drift
      - alert: KeywayRoutingDisagrees
        expr: >-
          count without (fingerprint) (count by (namespace, job, topic, fingerprint) (keyway_routing_info)) > 1
          and min by (namespace, job, topic) (keyway_topic_paused) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Replicas route {{ $labels.topic }} differently.
          runbook_url: docs/runbook.md#routing-disagrees
      - alert: KeywayUnknownOutcomes
        expr: sum by (namespace, job, topic) (rate(keyway_events_total{status="unknown"}[5m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Callers of {{ $labels.topic }} are told unknown.
          runbook_url: docs/runbook.md#unknown-outcomes
      # A stuck partition's age falls back each time that its requests give up, hence the window.
      - alert: KeywayStuckLane
        expr: max by (namespace, job, topic, partition) (max_over_time(keyway_lane_oldest_seconds[1m])) > 5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Partition {{ $labels.partition }} of {{ $labels.topic }} takes no writes.
          runbook_url: docs/runbook.md#stuck-lane
      - alert: KeywayTopicUnavailable
        expr: min by (namespace, job, topic) (keyway_topic_available) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Kafka lacks or denies {{ $labels.topic }}.
          runbook_url: docs/runbook.md#topic-unavailable
      - alert: KeywaySaturated
        expr: sum by (namespace, job, topic) (rate(keyway_rejected_requests_total{code="overloaded"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.topic }} are turned away for lack of memory.
          runbook_url: docs/runbook.md#saturated
      - alert: KeywayReloadFailed
        expr: min by (namespace, job) (keyway_config_last_reload_successful) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The configuration on disk is not the one in force.
          runbook_url: docs/runbook.md#reload-failed
      - alert: KeywayWindowFull
        expr: max by (namespace, job, topic) (keyway_window_bytes / keyway_window_limit_bytes) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The window of {{ $labels.topic }} has nearly used up window_memory.
          runbook_url: docs/runbook.md#window-full
      - alert: KeywayOwnersUnfenced
        expr: max by (namespace, job) (keyway_owners_unfenced) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The brokers do not fence former owners.
          runbook_url: docs/runbook.md#owners-unfenced
      - alert: KeywayThrottled
        expr: max by (namespace, job) (rate(keyway_kafka_throttled_seconds_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A Kafka quota slows the gateway.
          runbook_url: docs/runbook.md#throttled
      - alert: KeywayMoveWaits
        expr: >-
          max by (namespace, job, topic) (keyway_move_unsettled) == 1
          unless max by (namespace, job, topic) (keyway_overflow_queues{reason="move"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The new routing of {{ $labels.topic }} is still not in force.
          runbook_url: docs/runbook.md#move-waits
      - alert: KeywayFleetUnavailable
        expr: min by (namespace, job) (keyway_fleet_lease) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot use the fleet topic.
          runbook_url: docs/runbook.md#fleet-unavailable
      - alert: KeywayKafkaDown
        expr: keyway_kafka_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: A replica cannot reach Kafka.
          runbook_url: docs/runbook.md#kafka-down
      - alert: KeywayTopicPaused
        expr: max by (namespace, job, topic) (keyway_topic_paused) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topic }} has been paused for a quarter of an hour."
          runbook_url: docs/runbook.md#topic-paused
      - alert: KeywayNoOwner
        expr: sum by (namespace, job, topic) (keyway_owned_partitions) < max by (namespace, job, topic) (keyway_reachable_partitions)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A partition of {{ $labels.topic }} has no owner.
          runbook_url: docs/runbook.md#no-owner
      # A caller that passes its own rate has only itself to blame.
      - alert: KeywayErrorRate
        expr: >-
          (sum by (namespace, job) (rate(keyway_http_requests_total{status=~"5..|429"}[5m]))
          - (sum by (namespace, job) (rate(keyway_rejected_requests_total{code="rate_limited"}[5m]))
          or 0 * sum by (namespace, job) (keyway_http_requests_total)))
          / sum by (namespace, job) (rate(keyway_http_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail through no fault of their own.
          runbook_url: docs/runbook.md#error-rate
      - alert: KeywayOverflowStuck
        expr: max by (namespace, job, topic) (keyway_overflow_stuck) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Deferred events of {{ $labels.topic }} cannot be copied.
          runbook_url: docs/runbook.md#overflow-stuck
      - alert: KeywayOverflowOld
        expr: >-
          max by (namespace, job, topic) (keyway_overflow_oldest_seconds)
          > max by (namespace, job, topic) (keyway_overflow_max_delay_seconds) / 2
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Deferred events of {{ $labels.topic }} have waited for half of max_delay.
          runbook_url: docs/runbook.md#overflow-old
      - alert: KeywayOverflowUnavailable
        expr: min by (namespace, job, topic) (keyway_overflow_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No more keys of {{ $labels.topic }} can be deferred.
          runbook_url: docs/runbook.md#overflow-unavailable
      # The lag in seconds is the records left, over the partition's rate.
      - alert: KeywayConsumersBehind
        expr: >-
          max by (namespace, job, topic, group) (
          (max by (namespace, job, topic, group, partition) (keyway_group_lag) > 100)
          / ignoring (group) group_left () (partition:keyway_events:rate5m > 0)) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The group {{ $labels.group }} is over five minutes behind on {{ $labels.topic }}.
          runbook_url: docs/runbook.md#consumers-behind
      - alert: KeywayDeadLetters
        expr: sum by (namespace, job, topic) (rate(keyway_skipped_messages_total{reason="dead_lettered"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Events of {{ $labels.topic }} are being set aside.
          runbook_url: docs/runbook.md#dead-letters
      - alert: KeywayDeliveriesWait
        expr: keyway_waiting_deliveries > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Deliveries of {{ $labels.caller }} wait in memory, and a restart would lose them.
          runbook_url: docs/runbook.md#deliveries-wait
      - alert: KeywayDeliveriesDropped
        expr: increase(keyway_dropped_deliveries_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Deliveries of {{ $labels.caller }} were dropped, and their sender will not retry.
          runbook_url: docs/runbook.md#deliveries-wait
