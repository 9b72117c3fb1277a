# Each rule takes the routers of one `job` for one cluster.
groups:
  - name: warmroute
    rules:
      - alert: WarmrouteHitRateBelowPrediction
        expr: |
          (
            sum by (job) (rate(warmroute_predicted_cached_tokens_total[10m]))
            - sum by (job) (rate(warmroute_cached_tokens_total[10m]))
          ) / sum by (job) (rate(warmroute_prompt_tokens_total[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The hit rate is {{ $value | humanizePercentage }} of prompt tokens below its prediction.
          description: >-
            Either blocks are evicted while prompts wait, or the index lags, or vLLM's hits follow another rule than
            its bridge was told, or vLLM runs without --enable-prompt-tokens-details.

      - alert: WarmrouteNoWorkers
        expr: warmroute_workers == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Router {{ $labels.instance }} has no worker, and refuses every request.

      - alert: WarmrouteIndexUnreachable
        expr: warmroute_index_reachable == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Router {{ $labels.instance }} cannot reach Redis, so it predicts no hits and finds no new worker.

      - alert: WarmrouteIndexLagging
        expr: max by (job, worker) (warmroute_worker_index_lag_seconds) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The index is {{ $value | humanizeDuration }} behind {{ $labels.worker }}. Is Redis full or slow?

      - alert: WarmrouteRepublishing
        expr: max by (job, worker) (increase(warmroute_worker_republishes_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Redis keeps losing the entries of {{ $labels.worker }}. Is its maxmemory-policy noeviction?

      - alert: WarmrouteWorkerAiling
        expr: min by (job, worker) (avg_over_time(warmroute_worker_serving[5m])) < 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prompts are kept from {{ $labels.worker }}. `warmroute status` says why.

      - alert: WarmrouteRequestsFailing
        expr: |
          sum by (job) (rate(warmroute_requests_total{outcome=~"error|unavailable|overloaded"}[5m]))
          / sum by (job) (rate(warmroute_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of their callers."

      - alert: WarmrouteUsageLogFailing
        expr: increase(warmroute_usage_log_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Router {{ $labels.instance }} cannot write its usage log. The missing records are in its error log.
