groups:
  - name: fpm
    rules:
      - alert: FpmDown
        expr: up{job="fpm"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The master on {{ $labels.instance }} does not answer."

      - alert: FpmPoolFailing
        expr: fpm_pool_state{state="failing"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} cannot start workers. The error log has the cause."

      - alert: FpmRefusingRequests
        expr: rate(fpm_queue_rejected_total[5m]) + rate(fpm_queue_timeouts_total[5m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} answers 503 or 504 from its queue. Run fpm stacks."

      - alert: FpmServerErrors
        expr: >
          sum without (status) (rate(fpm_requests_total{status="5xx"}[5m]))
          / sum without (status) (rate(fpm_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the answers of pool {{ $labels.pool }} are 5xx."

      - alert: FpmSaturated
        expr: avg_over_time(fpm_utilisation_ratio[10m]) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has almost no spare workers."

      - alert: FpmLongQueueWait
        expr: histogram_quantile(0.95, rate(fpm_queue_wait_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 500 ms for a worker of pool {{ $labels.pool }}."

      - alert: FpmWorkersCrashing
        expr: increase(fpm_crashes_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Workers of pool {{ $labels.pool }} keep dying."

      - alert: FpmRequestsTimingOut
        expr: increase(fpm_request_timeouts_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} cuts requests at their deadline."
