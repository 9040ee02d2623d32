# Example alerts for Prometheus: add this file to its `rule_files`. They expect a scrape job named
# tensorlease. The thresholds are starting points.
groups:
  - name: tensorlease
    rules:
      - alert: TensorleaseDown
        expr: up{job="tensorlease"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} does not answer. Read its log."

      - alert: TensorleaseRestarting
        expr: resets(tensorlease_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} keeps restarting. Read its log."

      - alert: TensorleaseTritonDown
        expr: tensorlease_upstream_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Triton does not answer on {{ $labels.instance }}. Run tensorlease doctor."

      - alert: TensorleaseTritonNotReady
        expr: tensorlease_upstream_models_ready == 0 and tensorlease_upstream_ready == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "A model on {{ $labels.instance }} does not load. Run tensorlease status."

      - alert: TensorleaseTritonProblem
        expr: tensorlease_upstream_problem == 1 and tensorlease_upstream_ready == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Triton on {{ $labels.instance }} refuses shared memory or is too old. Run tensorlease
            doctor.

      - alert: TensorleaseMisconfigured
        expr: tensorlease_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The settings on {{ $labels.instance }} have a fault. Run tensorlease status."

      - alert: TensorleaseMemoryNearlyFull
        expr: >-
          (tensorlease_memory_leased_bytes + tensorlease_memory_draining_bytes)
          / tensorlease_memory_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.memory }} memory on {{ $labels.instance }} is over 90% full. tensorlease
            status shows who holds it.

      - alert: TensorleaseRefusingLeases
        expr: rate(tensorlease_refused_leases_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Leases of {{ $labels.memory }} memory are refused on {{ $labels.instance }}. tensorlease
            status shows who holds it.

      - alert: TensorleaseShedding
        expr: rate(tensorlease_shed_requests_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests come faster than Triton on {{ $labels.instance }} answers them."

      # In the next three, a request that its caller cancelled counts neither way.
      - alert: TensorleaseModelFailing
        expr: >-
          sum without (result) (rate(tensorlease_requests_total{result=~"model_failed|upstream_lost"}[5m]))
          / sum without (result) (rate(tensorlease_requests_total{result!="cancelled"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Over 5% of the requests to {{ or $labels.model "other models" }} on
            {{ $labels.instance }} fail. Read Triton's log.

      - alert: TensorleaseModelTimingOut
        expr: >-
          sum without (result) (rate(tensorlease_requests_total{result="timed_out"}[5m]))
          / sum without (result) (rate(tensorlease_requests_total{result!="cancelled"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Over 5% of the requests to {{ or $labels.model "other models" }} on
            {{ $labels.instance }} time out. tensorlease status shows whose they are.

      - alert: TensorleaseRefusingRequests
        expr: >-
          sum without (result) (rate(tensorlease_requests_total{result="refused"}[5m]))
          / sum without (result) (rate(tensorlease_requests_total{result!="cancelled"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Over 5% of the requests to {{ or $labels.model "unknown models" }} on
            {{ $labels.instance }} are refused. tensorlease status shows whose, and why.

      - alert: TensorleaseModelStuck
        expr: tensorlease_stuck_requests > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Requests to {{ or $labels.model "other models" }} on {{ $labels.instance }} get no
            answer. Reload the model, or restart Triton.
