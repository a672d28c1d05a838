# Every series is healthy for 20 minutes, bad for 30 and healthy again; at 100 minutes it is absent.
rule_files: [../files/rules.yaml]
group_eval_order: [keyway.records, keyway.alerts]
tests:
  - name: KeywayPartitionSkew
    interval: 1m
    input_series:
      - series: keyway_partition_events_total{topic="t", instance="a", partition="0"}
        values: 0+6000x20 180000+60000x29 1926000+6000x29
      - series: keyway_partition_events_total{topic="t", instance="a", partition="1"}
        values: 0+6000x80
      - series: keyway_partition_events_total{topic="t", instance="b", partition="2"}
        values: 0+6000x80
      - series: keyway_reachable_partitions{topic="t", instance="a"}
        values: 3x80
      - series: keyway_reachable_partitions{topic="t", instance="b"}
        values: 3x80
      - series: keyway_partition_events_total{topic="quiet", instance="a", partition="0"}
        values: 0+60x80
      - series: keyway_reachable_partitions{topic="quiet", instance="a"}
        values: 3x80
      - series: keyway_partition_events_total{topic="pinned", instance="a", partition="0"}
        values: 0+6000x80
      - series: keyway_reachable_partitions{topic="pinned", instance="a"}
        values: 1x80
    alert_rule_test:
      - {alertname: KeywayPartitionSkew, eval_time: 19m}
      - alertname: KeywayPartitionSkew
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: One partition of t takes over twice the mean.
              runbook_url: docs/runbook.md#partition-skew
      - {alertname: KeywayPartitionSkew, eval_time: 70m}
      - {alertname: KeywayPartitionSkew, eval_time: 100m}
  - name: KeywayHotKey
    interval: 1m
    input_series:
      - series: keyway_partition_events_total{topic="t", instance="a", partition="0"}
        values: 0+6000x20 180000+60000x29 1926000+6000x29
      - series: keyway_partition_events_total{topic="t", instance="a", partition="1"}
        values: 0+6000x80
      - series: keyway_partition_events_total{topic="t", instance="b", partition="2"}
        values: 0+6000x80
      - series: keyway_reachable_partitions{topic="t", instance="a"}
        values: 3x80
      - series: keyway_reachable_partitions{topic="t", instance="b"}
        values: 3x80
      - series: keyway_partition_events_total{topic="quiet", instance="a", partition="0"}
        values: 0+60x80
      - series: keyway_reachable_partitions{topic="quiet", instance="a"}
        values: 3x80
      - series: keyway_partition_events_total{topic="pinned", instance="a", partition="0"}
        values: 0+6000x80
      - series: keyway_reachable_partitions{topic="pinned", instance="a"}
        values: 1x80
      - series: keyway_hot_key_share{topic="t", instance="a"}
        values: 0.01x20 0.8x29 0.01x29
      - series: keyway_hot_key_share{topic="quiet", instance="a"}
        values: 1x80
      - series: keyway_hot_key_share{topic="pinned", instance="a"}
        values: 1x80
    alert_rule_test:
      - {alertname: KeywayHotKey, eval_time: 19m}
      - alertname: KeywayHotKey
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: One key sends over a quarter of t.
              runbook_url: docs/runbook.md#hot-key
      - {alertname: KeywayHotKey, eval_time: 70m}
      - {alertname: KeywayHotKey, eval_time: 100m}
  - name: KeywaySplitKeys
    interval: 1m
    input_series:
      - series: keyway_split_keys_total{topic="t"}
        values: 0+0x20 5+5x29 150+0x29
    alert_rule_test:
      - {alertname: KeywaySplitKeys, eval_time: 19m}
      - alertname: KeywaySplitKeys
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: Keys of t reach more than one partition.
              runbook_url: docs/runbook.md#split-keys
      - {alertname: KeywaySplitKeys, eval_time: 70m}
      - {alertname: KeywaySplitKeys, eval_time: 100m}
  - name: KeywayPartitionDrift
    interval: 1m
    input_series:
      - series: keyway_partition_count_drift{topic="t"}
        values: 0x20 4x29 0x29
    alert_rule_test:
      - {alertname: KeywayPartitionDrift, eval_time: 19m}
      - alertname: KeywayPartitionDrift
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: info, topic: t}
            exp_annotations:
              summary: Kafka and the configuration differ on the partitions of t.
              runbook_url: docs/runbook.md#partition-drift
      - {alertname: KeywayPartitionDrift, eval_time: 70m}
      - {alertname: KeywayPartitionDrift, eval_time: 100m}
  - name: KeywayRoutingDisagrees
    interval: 1m
    input_series:
      - series: keyway_routing_info{topic="t", instance="a", fingerprint="1"}
        values: 1x80
      - series: keyway_routing_info{topic="t", instance="b", fingerprint="2"}
        values: _x21 1x29 stale
      - series: keyway_topic_paused{topic="t"}
        values: 0x80
      - series: keyway_routing_info{topic="paused", fingerprint="1"}
        values: 1x80
      - series: keyway_routing_info{topic="paused", fingerprint="2"}
        values: 1x80
      - series: keyway_topic_paused{topic="paused"}
        values: 1x80
    alert_rule_test:
      - {alertname: KeywayRoutingDisagrees, eval_time: 19m}
      - alertname: KeywayRoutingDisagrees
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical, topic: t}
            exp_annotations:
              summary: Replicas route t differently.
              runbook_url: docs/runbook.md#routing-disagrees
      - {alertname: KeywayRoutingDisagrees, eval_time: 70m}
      - {alertname: KeywayRoutingDisagrees, eval_time: 100m}
  - name: KeywayUnknownOutcomes
    interval: 1m
    input_series:
      - series: keyway_events_total{topic="t", status="unknown"}
        values: 0+0x20 5+5x29 150+0x29
      - series: keyway_events_total{topic="t", status="written"}
        values: 0+6000x80
    alert_rule_test:
      - {alertname: KeywayUnknownOutcomes, eval_time: 19m}
      - alertname: KeywayUnknownOutcomes
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: Callers of t are told unknown.
              runbook_url: docs/runbook.md#unknown-outcomes
      - {alertname: KeywayUnknownOutcomes, eval_time: 70m}
      - {alertname: KeywayUnknownOutcomes, eval_time: 100m}
  - name: KeywayStuckLane
    interval: 1m
    input_series:
      - series: keyway_lane_oldest_seconds{topic="t", partition="0"}
        values: 0.01x20 9x29 0.01x29
    alert_rule_test:
      - {alertname: KeywayStuckLane, eval_time: 19m}
      - alertname: KeywayStuckLane
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical, topic: t, partition: "0"}
            exp_annotations:
              summary: Partition 0 of t takes no writes.
              runbook_url: docs/runbook.md#stuck-lane
      - {alertname: KeywayStuckLane, eval_time: 70m}
      - {alertname: KeywayStuckLane, eval_time: 100m}
  - name: KeywayTopicUnavailable
    interval: 1m
    input_series:
      - series: keyway_topic_available{topic="t"}
        values: 1x20 0x29 1x29
    alert_rule_test:
      - {alertname: KeywayTopicUnavailable, eval_time: 19m}
      - alertname: KeywayTopicUnavailable
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical, topic: t}
            exp_annotations:
              summary: Kafka lacks or denies t.
              runbook_url: docs/runbook.md#topic-unavailable
      - {alertname: KeywayTopicUnavailable, eval_time: 70m}
      - {alertname: KeywayTopicUnavailable, eval_time: 100m}
  - name: KeywaySaturated
    interval: 1m
    input_series:
      - series: keyway_rejected_requests_total{topic="t", code="overloaded"}
        values: 0+0x20 5+5x29 150+0x29
      - series: keyway_rejected_requests_total{topic="t", code="malformed"}
        values: 0+6000x80
    alert_rule_test:
      - {alertname: KeywaySaturated, eval_time: 19m}
      - alertname: KeywaySaturated
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: Requests to t are turned away for lack of memory.
              runbook_url: docs/runbook.md#saturated
      - {alertname: KeywaySaturated, eval_time: 70m}
      - {alertname: KeywaySaturated, eval_time: 100m}
  - name: KeywayReloadFailed
    interval: 1m
    input_series:
      - series: keyway_config_last_reload_successful
        values: 1x20 0x29 1x29
    alert_rule_test:
      - {alertname: KeywayReloadFailed, eval_time: 19m}
      - alertname: KeywayReloadFailed
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The configuration on disk is not the one in force.
              runbook_url: docs/runbook.md#reload-failed
      - {alertname: KeywayReloadFailed, eval_time: 70m}
      - {alertname: KeywayReloadFailed, eval_time: 100m}
  - name: KeywayWindowFull
    interval: 1m
    input_series:
      - series: keyway_window_bytes{topic="t"}
        values: 50x20 95x29 50x29
      - series: keyway_window_limit_bytes{topic="t"}
        values: 100x80
    alert_rule_test:
      - {alertname: KeywayWindowFull, eval_time: 19m}
      - alertname: KeywayWindowFull
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: The window of t has nearly used up window_memory.
              runbook_url: docs/runbook.md#window-full
      - {alertname: KeywayWindowFull, eval_time: 70m}
  - name: KeywayOwnersUnfenced
    interval: 1m
    input_series:
      - series: keyway_owners_unfenced
        values: 0x20 1x29 0x29
    alert_rule_test:
      - {alertname: KeywayOwnersUnfenced, eval_time: 19m}
      - alertname: KeywayOwnersUnfenced
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The brokers do not fence former owners.
              runbook_url: docs/runbook.md#owners-unfenced
      - {alertname: KeywayOwnersUnfenced, eval_time: 70m}
  - name: KeywayThrottled
    interval: 1m
    input_series:
      - series: keyway_kafka_throttled_seconds_total
        values: 0+0x20 30+30x29 900+0x29
    alert_rule_test:
      - {alertname: KeywayThrottled, eval_time: 19m}
      - alertname: KeywayThrottled
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A Kafka quota slows the gateway.
              runbook_url: docs/runbook.md#throttled
      - {alertname: KeywayThrottled, eval_time: 70m}
  - name: KeywayMoveWaits
    interval: 1m
    input_series:
      - series: keyway_move_unsettled{topic="t"}
        values: 0x5 1x5 0x9 1x29 0x29
    alert_rule_test:
      - {alertname: KeywayMoveWaits, eval_time: 19m}
      - alertname: KeywayMoveWaits
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: The new routing of t is still not in force.
              runbook_url: docs/runbook.md#move-waits
      - {alertname: KeywayMoveWaits, eval_time: 70m}
  - name: KeywayFleetUnavailable
    interval: 1m
    input_series:
      - series: keyway_fleet_lease
        values: 1x20 0x29 1x29
    alert_rule_test:
      - {alertname: KeywayFleetUnavailable, eval_time: 19m}
      - alertname: KeywayFleetUnavailable
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A replica cannot use the fleet topic.
              runbook_url: docs/runbook.md#fleet-unavailable
      - {alertname: KeywayFleetUnavailable, eval_time: 70m}
  - name: An isolated key raises no alarm
    interval: 1m
    input_series:
      - {series: 'keyway_partition_events_total{topic="t", partition="0"}', values: 0+600x40}
      - {series: 'keyway_partition_events_total{topic="t", partition="1"}', values: 0+600x40}
      - {series: 'keyway_partition_events_total{topic="t", partition="2"}', values: 0+6000x40}
      - {series: 'keyway_partition_isolated{topic="t", partition="2"}', values: 1x40}
      - {series: 'keyway_reachable_partitions{topic="t"}', values: 3x40}
      - {series: 'keyway_hot_key_share{topic="t"}', values: 0.8x40}
    alert_rule_test:
      - {alertname: KeywayHotKey, eval_time: 35m}
      - {alertname: KeywayPartitionSkew, eval_time: 35m}
    promql_expr_test:
      - expr: topic:keyway_partition_skew:ratio5m
        eval_time: 35m
        exp_samples:
          - {labels: 'topic:keyway_partition_skew:ratio5m{topic="t"}', value: 1}
  - name: KeywayKafkaDown
    interval: 1m
    input_series:
      - series: keyway_kafka_up
        values: 1x20 0x29 1x29
    alert_rule_test:
      - {alertname: KeywayKafkaDown, eval_time: 19m}
      - alertname: KeywayKafkaDown
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A replica cannot reach Kafka.
              runbook_url: docs/runbook.md#kafka-down
      - {alertname: KeywayKafkaDown, eval_time: 70m}
  - name: KeywayTopicPaused
    interval: 1m
    input_series:
      - series: keyway_topic_paused{topic="t"}
        values: 0x20 1x29 0x29
    alert_rule_test:
      - {alertname: KeywayTopicPaused, eval_time: 19m}
      - alertname: KeywayTopicPaused
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: t has been paused for a quarter of an hour.
              runbook_url: docs/runbook.md#topic-paused
      - {alertname: KeywayTopicPaused, eval_time: 70m}
  - name: KeywayNoOwner
    interval: 1m
    input_series:
      - series: keyway_owned_partitions{topic="t"}
        values: 4x20 3x29 4x29
      - series: keyway_reachable_partitions{topic="t"}
        values: 4x80
    alert_rule_test:
      - {alertname: KeywayNoOwner, eval_time: 19m}
      - alertname: KeywayNoOwner
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical, topic: t}
            exp_annotations:
              summary: A partition of t has no owner.
              runbook_url: docs/runbook.md#no-owner
      - {alertname: KeywayNoOwner, eval_time: 70m}
  - name: KeywayErrorRate
    interval: 1m
    input_series:
      - series: keyway_http_requests_total{status="503"}
        values: 0x20 0+60x29 1740x29
      - series: keyway_http_requests_total{status="200"}
        values: 0+600x80
    alert_rule_test:
      - {alertname: KeywayErrorRate, eval_time: 19m}
      - alertname: KeywayErrorRate
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 5% of requests fail through no fault of their own.
              runbook_url: docs/runbook.md#error-rate
      - {alertname: KeywayErrorRate, eval_time: 70m}
  - name: KeywayOverflowStuck
    interval: 1m
    input_series:
      - series: keyway_overflow_stuck{topic="t"}
        values: 0x20 1x29 0x29
    alert_rule_test:
      - {alertname: KeywayOverflowStuck, eval_time: 19m}
      - alertname: KeywayOverflowStuck
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical, topic: t}
            exp_annotations:
              summary: Deferred events of t cannot be copied.
              runbook_url: docs/runbook.md#overflow-stuck
      - {alertname: KeywayOverflowStuck, eval_time: 70m}
  - name: KeywayOverflowOld
    interval: 1m
    input_series:
      - series: keyway_overflow_oldest_seconds{topic="t",reason="pace"}
        values: 100x20 1000x29 0x29
      - series: keyway_overflow_max_delay_seconds{topic="t"}
        values: 1800x80
    alert_rule_test:
      - {alertname: KeywayOverflowOld, eval_time: 19m}
      - alertname: KeywayOverflowOld
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: Deferred events of t have waited for half of max_delay.
              runbook_url: docs/runbook.md#overflow-old
      - {alertname: KeywayOverflowOld, eval_time: 70m}
  - name: KeywayOverflowUnavailable
    interval: 1m
    input_series:
      - series: keyway_overflow_ready{topic="t"}
        values: 1x20 0x29 1x29
    alert_rule_test:
      - {alertname: KeywayOverflowUnavailable, eval_time: 19m}
      - alertname: KeywayOverflowUnavailable
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: No more keys of t can be deferred.
              runbook_url: docs/runbook.md#overflow-unavailable
      - {alertname: KeywayOverflowUnavailable, eval_time: 70m}
  - name: KeywayConsumersBehind
    interval: 1m
    input_series:
      - series: keyway_group_lag{topic="t",group="g",partition="0"}
        values: 500x20 9000x29 0x29
      - series: keyway_partition_events_total{topic="t",partition="0"}
        values: 0+600x80
    alert_rule_test:
      - {alertname: KeywayConsumersBehind, eval_time: 19m}
      - alertname: KeywayConsumersBehind
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t, group: g}
            exp_annotations:
              summary: The group g is over five minutes behind on t.
              runbook_url: docs/runbook.md#consumers-behind
      - {alertname: KeywayConsumersBehind, eval_time: 70m}
  - name: KeywayDeadLetters
    interval: 1m
    input_series:
      - series: keyway_skipped_messages_total{topic="t",reason="dead_lettered"}
        values: 0x20 0+1x29 29x29
    alert_rule_test:
      - {alertname: KeywayDeadLetters, eval_time: 19m}
      - alertname: KeywayDeadLetters
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, topic: t}
            exp_annotations:
              summary: Events of t are being set aside.
              runbook_url: docs/runbook.md#dead-letters
      - {alertname: KeywayDeadLetters, eval_time: 70m}
  - name: A caller over its own rate pages nobody
    interval: 1m
    input_series:
      - series: keyway_http_requests_total{status="429"}
        values: 0+600x30
      - series: keyway_rejected_requests_total{topic="t",code="rate_limited"}
        values: 0+600x30
    alert_rule_test:
      - {alertname: KeywayErrorRate, eval_time: 25m}
  - name: An outage of two minutes is noticed while it lasts
    interval: 30s
    input_series:
      - series: keyway_kafka_up
        values: 1x3 0x3 1x3
    alert_rule_test:
      - alertname: KeywayKafkaDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A replica cannot reach Kafka.
              runbook_url: docs/runbook.md#kafka-down
  - name: KeywayDeliveriesWait
    interval: 1m
    input_series:
      - series: keyway_waiting_deliveries{caller="c"}
        values: 0x20 3x29 0x29
    alert_rule_test:
      - {alertname: KeywayDeliveriesWait, eval_time: 19m}
      - alertname: KeywayDeliveriesWait
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, caller: c}
            exp_annotations:
              summary: Deliveries of c wait in memory, and a restart would lose them.
              runbook_url: docs/runbook.md#deliveries-wait
      - {alertname: KeywayDeliveriesWait, eval_time: 70m}
  - name: KeywayDeliveriesDropped
    interval: 1m
    input_series:
      - series: keyway_dropped_deliveries_total{caller="c"}
        values: 0x20 0+1x29 29x29
    alert_rule_test:
      - {alertname: KeywayDeliveriesDropped, eval_time: 19m}
      - alertname: KeywayDeliveriesDropped
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical, caller: c}
            exp_annotations:
              summary: Deliveries of c were dropped, and their sender will not retry.
              runbook_url: docs/runbook.md#deliveries-wait
      - {alertname: KeywayDeliveriesDropped, eval_time: 70m}
