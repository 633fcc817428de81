# For `promtool test rules`.
rule_files: [../../deploy/alerts.yml]

tests:
  - name: a sound fleet, with a restart and an erasure
    interval: 1m
    input_series:
      - {series: 'up{job="reckv", instance="a"}', values: 1x4 0 1x15}
      - {series: 'up{job="other", instance="x"}', values: 0x20}
      - {series: 'haproxy_server_status{proxy="http", server="a", state="UP"}', values: 1x4 0 0 1x14}
      - {series: 'haproxy_server_status{proxy="http", server="b", state="DOWN"}', values: 0x20}
      - {series: 'haproxy_backend_active_servers{proxy="http"}', values: 3x4 2 2 3x14}
      - {series: 'reckv_serve_answered_total{instance="a"}', values: 0+1000x20}
      - {series: 'reckv_serve_errors_total{instance="a", status="429"}', values: 0+5x20}
      - {series: 'reckv_serve_errors_total{instance="a", status="400"}', values: 0+500x20}
      - {series: 'reckv_serve_forget_pending_users{instance="a"}', values: 0x13 9 9 0x5}
      - {series: 'reckv_serve_forget_listed_users{instance="a"}', values: 0x13 9x7}
      - {series: 'reckv_serve_forget_pending_users{instance="busy"}', values: 2x20}
      - {series: 'reckv_serve_forget_listed_users{instance="busy"}', values: 2+60x20}
      - {series: 'reckv_serve_forget_file_errors{instance="a"}', values: 0x20}
      - {series: 'reckv_serve_non_finite_total{instance="a"}', values: 3x20}
      - {series: 'reckv_serve_load_failures_total{instance="a"}', values: 1x20}
      - {series: 'reckv_ssd_folders_down{instance="a"}', values: 0x20}
      - {series: 'reckv_remote_servers_down{instance="a"}', values: 0x13 1 1 0x5}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: []}

  - name: every fault
    interval: 1m
    input_series:
      - {series: 'up{job="reckv", instance="a"}', values: 1x4 0x16}
      - {series: 'haproxy_server_status{proxy="http", server="a", state="UP"}', values: 1x4 0x16}
      - {series: 'haproxy_backend_active_servers{proxy="http"}', values: 3x15 0x5}
      - {series: 'reckv_serve_answered_total{instance="b"}', values: 0+1000x20}
      - {series: 'reckv_serve_errors_total{instance="b", status="429"}', values: 0+20x20}
      - {series: 'reckv_serve_forget_pending_users{instance="b"}', values: 2+1x20}
      - {series: 'reckv_serve_forget_listed_users{instance="b"}', values: 7+1x20}
      - {series: 'reckv_serve_forget_file_errors{instance="b"}', values: 0x20}
      - {series: 'reckv_serve_forget_pending_users{instance="c"}', values: 0x20}
      - {series: 'reckv_serve_forget_file_errors{instance="c"}', values: 1x20}
      - {series: 'reckv_serve_non_finite_total{instance="b"}', values: 0x15 1x5}
      - {series: 'reckv_serve_load_failures_total{instance="c"}', values: 0x5 1x15}
      - {series: 'reckv_ssd_folders_down{instance="b"}', values: 1x20}
      - {series: 'reckv_remote_servers_down{instance="b"}', values: 0x20}
      - {series: 'reckv_ssd_folders_down{instance="c"}', values: 0x20}
      - {series: 'reckv_remote_servers_down{instance="c"}', values: 1x20}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RecKVReplicaDown"}', value: 1}
          - {labels: '{alertname="RecKVFleetDown"}', value: 1}
          - {labels: '{alertname="RecKVNotScraped", instance="a"}', value: 1}
          - {labels: '{alertname="RecKVCallsRefused"}', value: 1}
          - {labels: '{alertname="RecKVErasureIncomplete", instance="b"}', value: 1}
          - {labels: '{alertname="RecKVErasureIncomplete", instance="c"}', value: 1}
          - {labels: '{alertname="RecKVScoresNotFinite", instance="b"}', value: 1}
          - {labels: '{alertname="RecKVReleaseFailed", instance="c"}', value: 1}
          - {labels: '{alertname="RecKVTierDown", instance="b"}', value: 1}
          - {labels: '{alertname="RecKVTierDown", instance="c"}', value: 1}
