# For `promtool test rules`.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'warmroute_prompt_tokens_total{job="short"}', values: 0+1000x30}
      - {series: 'warmroute_predicted_cached_tokens_total{job="short"}', values: 0+800x30}
      - {series: 'warmroute_cached_tokens_total{job="short"}', values: 0+500x30}
      - {series: 'warmroute_prompt_tokens_total{job="cold"}', values: 0+1000x30}
      - {series: 'warmroute_predicted_cached_tokens_total{job="cold"}', values: 0+20x30}
      - {series: 'warmroute_cached_tokens_total{job="cold"}', values: 0+0x30}
      - {series: 'warmroute_prompt_tokens_total{job="idle"}', values: 9+0x30}
      - {series: 'warmroute_predicted_cached_tokens_total{job="idle"}', values: 9+0x30}
      - {series: 'warmroute_cached_tokens_total{job="idle"}', values: 0+0x30}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="WarmrouteHitRateBelowPrediction", job="short"}', value: 1}]
