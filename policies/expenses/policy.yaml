tools:
  submit_expense:
    scopes: [expenses:submit]
    rate_limit: 20/minute
    idempotency: {argument: claim_ref}   # a retry gets the stored outcome and creates no second claim
    plain_text: [notes]

  # The API does not check a claim's owner, so reading also requires the finance role.
  get_expense:
    roles: [finance]
    read_only: true

  approve_expense:
    roles: [finance]
