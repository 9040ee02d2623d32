# For `promtool test rules`. Each daemon but `well` and `closing` has one fault, which must fire one
# alert. The users of `closing` close 7 of every 9 streams.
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
      - {series: 'tensorlease_upstream_models_ready{instance="well"}', values: 1x15 0x5}
      - {series: 'tensorlease_stuck_requests{instance="well"}', values: 0x19 1}
      - {series: 'tensorlease_requests_total{instance="well",result="answered"}', values: 0+100x20}
      - {series: 'tensorlease_requests_total{instance="well",result="model_failed"}', values: 0+1x20}
      - {series: 'tensorlease_requests_total{instance="well",result="timed_out"}', values: 0+1x20}
      - {series: 'tensorlease_requests_total{instance="well",result="refused"}', values: 0+1x20}
      - {series: 'tensorlease_requests_total{instance="closing",result="answered"}', values: 0+2x20}
      - {series: 'tensorlease_requests_total{instance="closing",result="cancelled"}', values: 0+7x20}
      - {series: 'tensorlease_requests_total{instance="closing",result="model_failed"}', values: 0x20}
      - {series: 'tensorlease_requests_total{instance="closing",result="timed_out"}', values: 0x20}
      - {series: 'tensorlease_requests_total{instance="closing",result="refused"}', values: 0x20}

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
      - {series: 'tensorlease_requests_total{instance="failing",result="answered"}', values: 0+90x20}
      - {series: 'tensorlease_requests_total{instance="failing",result="model_failed"}', values: 0+10x20}
      - {series: 'tensorlease_requests_total{instance="failing",result="cancelled"}', values: 0+900x20}
      - {series: 'tensorlease_requests_total{instance="slow",result="answered"}', values: 0x20}
      - {series: 'tensorlease_requests_total{instance="slow",result="timed_out"}', values: 0+1x20}
      - {series: 'tensorlease_requests_total{instance="misshapen",result="answered"}', values: 0+90x20}
      - {series: 'tensorlease_requests_total{instance="misshapen",result="refused"}', values: 0+10x20}
      - {series: 'tensorlease_stuck_requests{instance="hung"}', values: 0x10 1x10}
      - {series: 'tensorlease_upstream_ready{instance="unloaded"}', values: 1x20}
      - {series: 'tensorlease_upstream_models_ready{instance="unloaded"}', values: 0x20}
      - {series: 'tensorlease_upstream_models_ready{instance="alone"}', values: 0x20}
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
          - {labels: '{alertname="TensorleaseModelTimingOut",instance="slow"}', value: 1}
          - {labels: '{alertname="TensorleaseRefusingRequests",instance="misshapen"}', value: 1}
          - {labels: '{alertname="TensorleaseModelStuck",instance="hung"}', value: 1}
          - {labels: '{alertname="TensorleaseTritonNotReady",instance="unloaded"}', value: 1}
