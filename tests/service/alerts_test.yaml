# For `promtool test rules`. Each daemon but `well` has one fault, which must fire one alert.
rule_files: [../../config/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tensorlease",instance="well"}', values: 1 1 0 1x20}
      - {series: 'tensorlease_uptime_seconds{instance="well"}', values: 600 0+60x20}
      - {series: 'tensorlease_upstream_ready{instance="well"}', values: 1x18 0 0}
      - {series: 'tensorlease_upstream_problem{instance="well"}', values: 0x18 1 1}
      - {series: 'tensorlease_warnings{instance="well"}', values: 0x20}
      - {series: 'tensorlease_memory_limit_bytes{instance="well"}', values: 100x20}
      - {series: 'tensorlease_memory_leased_bytes{instance="well"}', values: 80x20}
      - {series: 'tensorlease_memory_draining_bytes{instance="well"}', values: 5x20}
      - {series: 'tensorlease_refused_leases_total{instance="well"}', values: 0x16 1x3}
      - {series: 'tensorlease_shed_requests_total{instance="well"}', values: 7x20}
      - {series: 'tensorlease_model_requests_total{instance="well"}', values: 0+100x20}
      - {series: 'tensorlease_model_failures_total{instance="well"}', values: 0+1x20}

      - {series: 'up{job="tensorlease",instance="down"}', values: 0x20}
      - {series: 'tensorlease_uptime_seconds{instance="crashing"}', values: 9 1 9 1 9 1 9x14}
      - {series: 'tensorlease_upstream_ready{instance="alone"}', values: 0x20}
      - {series: 'tensorlease_upstream_problem{instance="alone"}', values: 1x20}
      - {series: 'tensorlease_upstream_ready{instance="unshared"}', values: 1x20}
      - {series: 'tensorlease_upstream_problem{instance="unshared"}', values: 1x20}
      - {series: 'tensorlease_warnings{instance="typo"}', values: 1x20}
      - {series: 'tensorlease_memory_limit_bytes{instance="full"}', values: 100x20}
      - {series: 'tensorlease_memory_leased_bytes{instance="full"}', values: 80x20}
      - {series: 'tensorlease_memory_draining_bytes{instance="full"}', values: 15x20}
      - {series: 'tensorlease_refused_leases_total{instance="refusing"}', values: 0+1x20}
      - {series: 'tensorlease_shed_requests_total{instance="busy"}', values: 0+1x20}
      - {series: 'tensorlease_model_requests_total{instance="failing"}', values: 0+100x20}
      - {series: 'tensorlease_model_failures_total{instance="failing"}', values: 0+10x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TensorleaseDown",instance="down"}', value: 1}
          - {labels: '{alertname="TensorleaseRestarting",instance="crashing"}', value: 1}
          - {labels: '{alertname="TensorleaseTritonDown",instance="alone"}', value: 1}
          - {labels: '{alertname="TensorleaseTritonProblem",instance="unshared"}', value: 1}
          - {labels: '{alertname="TensorleaseMisconfigured",instance="typo"}', value: 1}
          - {labels: '{alertname="TensorleaseMemoryNearlyFull",instance="full"}', value: 1}
          - {labels: '{alertname="TensorleaseRefusingLeases",instance="refusing"}', value: 1}
          - {labels: '{alertname="TensorleaseShedding",instance="busy"}', value: 1}
          - {labels: '{alertname="TensorleaseModelFailing",instance="failing"}', value: 1}
