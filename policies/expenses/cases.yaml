# callward test -c callward.yaml cases.yaml
cases:
  - name: an employee submits a claim
    scopes: [expenses:submit]
    tool: submit_expense
    arguments: {claim_ref: c-1, amount: 19.99, receipt_url: "https://files.example.com/1.pdf", notes: 出租车，机场}
    expect: allowed

  - name: nobody can submit for someone else
    scopes: [expenses:submit]
    tool: submit_expense
    arguments: {claim_ref: c-2, amount: 5, receipt_url: "https://files.example.com/2.pdf", employeeId: E-2}
    expect: schema_validation_failed

  - name: a fraction of a cent
    scopes: [expenses:submit]
    tool: submit_expense
    arguments: {claim_ref: c-3, amount: 19.999, receipt_url: "https://files.example.com/3.pdf"}
    expect: schema_validation_failed

  - name: submitting needs its scope
    roles: [finance]
    tool: submit_expense
    arguments: {claim_ref: c-4, amount: 5, receipt_url: "https://files.example.com/4.pdf"}
    expect: insufficient_scope

  - name: an employee cannot approve
    scopes: [expenses:submit]
    tool: approve_expense
    arguments: {expense_id: EXP-1}
    expect: forbidden

  - name: finance approves
    roles: [finance]
    tool: approve_expense
    arguments: {expense_id: EXP-1}
    expect: allowed
