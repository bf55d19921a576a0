# Every key of a policy.
client_features: [sampling]
monitor: rate_limit
defaults:
  rate_limit: [10/second, 1000/day]
  timeout: 10s
  extra_arguments: allow
  output:
    action: mask
    detect: [default, email]
    patterns: {staff_no: 'EMP-\d{6}'}
    binary: allow
    labels: ignore
    ignore_paths: ["rows[*].locker"]
    ignore_labels: [voucher_key]
    ignore_values: [4111111111111111]
tools:
  place_order:
    anyone: false
    scopes: [orders:write]
    roles: trader
    clients: ["*.test"]
    when: args.quantity < 10
    rate_limit: none
    timeout: 1m
    extra_arguments: refuse
    output: {patterns: ['ORD-\d+']}
    input_schema: {}
    plain_text: [note]
    log: note
    read_only: false
    coerce: true
    aliases: [buy]
    idempotency: {argument: note}
  close_account: {roles: [manager], idempotency: required}
resources:
  "file:///reports/*":
    anyone: false
    scopes: [reports:read]
    roles: [analyst]
    clients: agent.test
    when: token.sub != ""
    rate_limit: 1/minute
    timeout: 1m
    extra_arguments: refuse
    output: {}
prompts:
  summarize:
    anyone: false
    scopes: [reports:read]
    roles: [analyst]
    clients: agent.test
    when: true
    rate_limit: 1/hour
    timeout: 1m
    extra_arguments: refuse
    output: {}
    input_schema: {}
    plain_text: [topic]
    log: ["*"]
