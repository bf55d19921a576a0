# These rules expect a scrape job named `callward`. The thresholds are starting points.
groups:
  - name: callward
    rules:
      - alert: CallwardDown
        expr: up{job="callward"} == 0 or absent(up{job="callward"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: callward cannot be scraped, so its tools may be unavailable.

      - alert: CallwardAuditLogUnwritable
        expr: callward_audit_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No request is forwarded. Check the disk, or the process that reads standard output.

      - alert: CallwardStoreFailing
        expr: increase(callward_store_failures_total[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Rate limits and idempotency keys cannot be checked. Check Redis, or state_dir.

      # This threshold suits one-day certificates that are renewed 8 hours before expiry. Raise it for longer lifetimes.
      - alert: CallwardCertificateExpiring
        expr: (callward_certificate_expiry_timestamp_seconds > 0) - time() < 4 * 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server certificate expires in less than 4 hours, and was not renewed.

      - alert: CallwardReloadFailed
        expr: increase(callward_reload_failures_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The last valid {{ $labels.part }} state is still in use. The cause is on standard error."

      # A new series starts at 1, which increase() does not detect, so the second operand matches new series.
      - alert: CallwardOutputBlocked
        expr: |
          sum by (server, rule) (
            increase(callward_requests_total{error_type="output_sanitization_failed"}[10m]) > 0
            or
            callward_requests_total{error_type="output_sanitization_failed"}
              unless callward_requests_total{error_type="output_sanitization_failed"} offset 10m
          )
        labels: {severity: warning}
        annotations:
          summary: "A result of {{ $labels.rule }} on {{ $labels.server }} was withheld. See callward audit search."

      - alert: CallwardManyRequestsBlocked
        expr: |
          sum by (server) (rate(callward_requests_total{decision="blocked"}[5m]))
            / (sum by (server) (rate(callward_requests_total[5m])) > 0.1) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of the requests to {{ $labels.server }} are blocked. See callward audit report."

      - alert: CallwardUpstreamFailing
        expr: |
          sum by (server) (rate(callward_requests_total{error_type=~"upstream_error|timeout"}[5m]))
            / sum by (server) (rate(callward_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.server }} fail or time out at the tool server."

      - alert: CallwardOverloaded
        expr: sum without (server, rule, decision) (increase(callward_requests_total{error_type="overloaded"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused because of overload. Add replicas, or raise the limits.

      - alert: CallwardHandshakesFailing
        expr: rate(callward_failed_handshakes_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: TLS handshakes are failing. A certificate may have expired, or the port is being scanned.

      - alert: CallwardSpansDropped
        expr: increase(callward_dropped_spans_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Traces are being lost. The collector is slow or down.
