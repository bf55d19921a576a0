# Run with: promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy sidecar raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="callward"}', values: 1+0x60}
      - {series: callward_audit_writable, values: 1+0x60}
      - {series: callward_store_failures_total, values: 3+0x60}
      - {series: callward_certificate_expiry_timestamp_seconds, values: 28800+0x60}
      - {series: 'callward_reload_failures_total{part="keys"}', values: 0+0x60}
      - {series: callward_failed_handshakes_total, values: 0+1x60}
      - {series: callward_dropped_spans_total, values: 5+0x60}
      - {series: 'callward_requests_total{server="bank",decision="allowed"}', values: 0+600x60}
      - {series: 'callward_requests_total{server="bank",decision="blocked",error_type="forbidden"}', values: 0+60x60}
      - {series: 'callward_requests_total{server="bank",decision="failed",error_type="timeout"}', values: 0+6x60}
      - {series: 'callward_requests_total{server="bank",error_type="output_sanitization_failed"}', values: 2+0x60}
      - {series: 'callward_requests_total{server="idle",decision="blocked",error_type="forbidden"}', values: 0+1x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="callward"}', values: 0+0x60}
      - {series: callward_audit_writable, values: 0+0x60}
      - {series: callward_store_failures_total, values: 0+1x60}
      - {series: callward_certificate_expiry_timestamp_seconds, values: 14400+0x60}
      - {series: 'callward_reload_failures_total{part="keys"}', values: 0+0x20 1+0x40}
      - {series: callward_failed_handshakes_total, values: 0+120x60}
      - {series: callward_dropped_spans_total, values: 0+5x60}
      - {series: 'callward_requests_total{server="bank",decision="allowed"}', values: 0+100x60}
      - {series: 'callward_requests_total{server="bank",decision="blocked",error_type="forbidden"}', values: 0+60x60}
      - {series: 'callward_requests_total{server="bank",decision="failed",error_type="timeout"}', values: 0+20x60}
      - {series: 'callward_requests_total{server="bank",decision="failed",error_type="overloaded"}', values: 0+1x60}
      - {series: 'callward_requests_total{server="bank",error_type="output_sanitization_failed"}', values: 0+1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="CallwardDown"}', value: 1}
          - {labels: '{alertname="CallwardAuditLogUnwritable"}', value: 1}
          - {labels: '{alertname="CallwardStoreFailing"}', value: 1}
          - {labels: '{alertname="CallwardCertificateExpiring"}', value: 1}
          - {labels: '{alertname="CallwardReloadFailed"}', value: 1}
          - {labels: '{alertname="CallwardOutputBlocked"}', value: 1}
          - {labels: '{alertname="CallwardManyRequestsBlocked"}', value: 1}
          - {labels: '{alertname="CallwardUpstreamFailing"}', value: 1}
          - {labels: '{alertname="CallwardOverloaded"}', value: 1}
          - {labels: '{alertname="CallwardHandshakesFailing"}', value: 1}
          - {labels: '{alertname="CallwardSpansDropped"}', value: 1}

  - name: the very first blocked result is noticed
    interval: 1m
    input_series:
      - series: 'callward_requests_total{server="bank",rule="get_customer",error_type="output_sanitization_failed"}'
        values: _x20 1+0x40
    alert_rule_test:
      - alertname: CallwardOutputBlocked
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, server: bank, rule: get_customer}
            exp_annotations: {summary: A result of get_customer on bank was withheld. See callward audit search.}
      - {alertname: CallwardOutputBlocked, eval_time: 40m, exp_alerts: []}
