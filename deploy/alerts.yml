groups:
  - name: reckv
    rules:
      # A replica that is not ready still answers Prometheus, so these two ask the proxy.
      - alert: RecKVReplicaDown
        expr: max by (server) (haproxy_server_status{proxy="http", state="UP"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} is down or not ready. Its users miss on the others."

      - alert: RecKVFleetDown
        expr: absent(haproxy_backend_active_servers{proxy="http"} > 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready, or no proxy answers. Every call fails.

      # The rules below are blind to a replica that Prometheus cannot reach.
      - alert: RecKVNotScraped
        expr: up{job="reckv"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."

      - alert: RecKVCallsRefused
        expr: >
          sum(rate(reckv_serve_errors_total{status=~"429|503"}[5m]))
          > 0.01 * sum(rate(reckv_serve_answered_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of calls are shed or refused. See where the time goes, or add a replica.

      # While lines keep coming some are always pending, so this asks whether any get done.
      - alert: RecKVErasureIncomplete
        expr: >
          reckv_serve_forget_file_errors > 0 or reckv_serve_forget_pending_users > 0
          and changes((reckv_serve_forget_listed_users - reckv_serve_forget_pending_users)[5m:1m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not erased all of the forget file. Its log says why."

      - alert: RecKVScoresNotFinite
        expr: increase(reckv_serve_non_finite_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Version {{ $labels.version }} of {{ $labels.model }} gives NaN. Roll it back."

      - alert: RecKVReleaseFailed
        expr: increase(reckv_serve_load_failures_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not load a version. Its index says why."

      - alert: RecKVTierDown
        expr: reckv_ssd_folders_down + reckv_remote_servers_down > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a disk or a Redis node, and recomputes."
