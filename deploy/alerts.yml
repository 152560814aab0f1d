# Prometheus alert rules. They expect the daemons under job="tierstore".
# A cache that fails costs prefill and not answers, so only a daemon that is down is critical.
groups:
  - name: tierstore
    rules:
      - alert: TierstoreDown
        expr: up{job="tierstore"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so its engines compute every prompt in full."

      - alert: TierstoreRestarting
        expr: changes(process_start_time_seconds{job="tierstore"}[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in an hour. Look for an OOM kill."

      - alert: TierstoreTierDown
        expr: tierstore_tier_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its {{ $labels.tier }} tier. Its log says why."

      - alert: TierstoreCorruptBlocks
        expr: increase(tierstore_corrupt_blocks_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Records on {{ $labels.instance }} failed their checksum, and were misses. Test the disk."

      - alert: TierstoreDiskErrors
        expr: increase(tierstore_disk_errors_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Disk reads or writes keep failing on {{ $labels.instance }}. Its log says why."

      - alert: TierstoreDroppingWrites
        expr: rate(tierstore_dropped_tokens_total[10m]) / rate(tierstore_stored_tokens_total[10m]) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of new tokens on {{ $labels.instance }} do not reach the disk."

      - alert: TierstoreSharedErrors
        expr: increase(tierstore_shared_errors_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Calls from {{ $labels.instance }} to Valkey keep failing. Look for a dead or a full shard."

      - alert: TierstoreDroppingSharedWrites
        expr: rate(tierstore_shared_dropped_tokens_total[10m]) / rate(tierstore_stored_tokens_total[10m]) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of new tokens on {{ $labels.instance }} do not reach Valkey."

      - alert: TierstoreSlowLookups
        expr: histogram_quantile(0.99, rate(tierstore_call_duration_seconds_bucket{call="lookup"}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of lookups on {{ $labels.instance }} is {{ $value | humanizeDuration }}."

      - alert: TierstoreReadsTimingOut
        expr: >-
          rate(tierstore_misses_total{reason="unavailable"}[10m])
          / ignoring (reason) rate(tierstore_requests_total[10m]) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests on {{ $labels.instance }} miss blocks that it holds."

      - alert: TierstoreTooSmall
        expr: >-
          rate(tierstore_misses_total{reason="evicted"}[30m])
          / ignoring (reason) rate(tierstore_requests_total[30m]) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests on {{ $labels.instance }} want evicted blocks."

      - alert: TierstoreHitRateFell
        expr: >-
          sum by (job) (rate(tierstore_hit_tokens_total[30m]))
          / sum by (job) (rate(tierstore_hit_tokens_total[30m]) + rate(tierstore_miss_tokens_total[30m]))
          < 0.5 * sum by (job) (rate(tierstore_hit_tokens_total[1d]))
          / sum by (job) (rate(tierstore_hit_tokens_total[1d]) + rate(tierstore_miss_tokens_total[1d]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate is {{ $value | humanizePercentage }}, under half of the day's. Did a prompt change?"
