# callward test -c bank.callward.yaml bank.cases.yaml
cases:
  - name: anyone reads a price
    tool: get_stock_price
    arguments: {symbol: ACME}
    expect: allowed

  - name: an argument that the tool does not declare
    tool: get_stock_price
    arguments: {symbol: ACME, debug: true}
    expect: schema_validation_failed

  - name: a teller reads a balance
    scopes: [accounts:read]
    tool: get_bank_balance
    arguments: {account_id: A-1042}
    expect: allowed

  - name: a teller cannot trade
    scopes: [accounts:read]
    tool: place_order
    arguments: {symbol: ACME, quantity: 10}
    expect: insufficient_scope

  - name: the largest order
    scopes: [orders:write]
    tool: place_order
    arguments: {symbol: ACME, quantity: 1000}
    expect: allowed

  - name: one share more
    scopes: [orders:write]
    tool: place_order
    arguments: {symbol: ACME, quantity: 1001}
    expect: schema_validation_failed

  - name: no scope opens a tool that has no rule
    scopes: [accounts:read, orders:write, crm:read]
    tool: close_account
    arguments: {account_id: A-1042}
    expect: tool_not_found

  - name: a misspelt tool is suggested to those who may use it
    scopes: [crm:read]
    tool: get_custmer
    expect: tool_id_typo

  - name: and to no one else
    tool: get_custmer
    expect: tool_not_found
