# The policy of the sample bank server. `callward demo` uses this file.
# A request is refused unless a rule allows it. The tool close_account has no rule, so it is never listed.

defaults:                     # the built-in defaults; a rule overrides them key by key
  rate_limit: 600/minute      # per user and tool
  timeout: 30s
  extra_arguments: refuse     # arguments that the tool's schema does not declare
  output:
    action: block             # withholds a result that contains an ID, card or mobile number

tools:
  get_stock_price:
    anyone: true              # any caller with a valid certificate and token
    read_only: true

  get_bank_balance:
    scopes: [accounts:read]   # the token must have all of these
    read_only: true
    rate_limit: 3/minute

  place_order:
    scopes: [orders:write]
    input_schema:             # applies in addition to the tool's own schema
      properties:
        quantity: {maximum: 1000}
    log: [note]               # redacted in the audit log, like passwords and card numbers

  get_customer:
    scopes: [crm:read]
    read_only: true
    output: {action: mask}    # returns 138****8000 instead of withholding the result

  export_cards:
    scopes: [crm:read]
    read_only: true           # its result contains card numbers, so the default action withholds it
