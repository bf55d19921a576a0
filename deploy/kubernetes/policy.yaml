tools:
  get_stock_price: {anyone: true, read_only: true}
  get_bank_balance: {scopes: [accounts:read], read_only: true, rate_limit: 3/minute}
  get_customer:
    scopes: [crm:read]
    read_only: true
    output: {action: mask}
