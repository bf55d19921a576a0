# An expense API with no MCP support. `serve` requires your own secret, certificates and issuer.
listen: 127.0.0.1:8443
secret_file: secret.key                 # at least 32 random bytes, identical on every replica
tls: {cert: certs/server.pem, key: certs/server.key, client_ca: certs/ca.pem}
issuers:
  - issuer: https://idp.example.com
    jwks: certs/jwks.json
audit: {path: audit.jsonl}
servers:
  expenses:
    public_url: https://tools.example.com/mcp
    policy: policy.yaml
    upstream:
      kind: rest
      url: http://127.0.0.1:8080
      specs: [specs/expense-v1.2.json]
      routes:
        submit_expense:
          request: POST /api/v1/expense/submit
          body:
            employeeId: "{token.sub}"   # from the verified token, so no argument can select another employee
            amount: "{args.amount}"     # keeps the number literal as it was sent
            receiptUrl: "{args.receipt_url}"
            notes: "{args.notes}"       # omitted if the argument is absent
          result: {expense_id: "{body.id}", status: PENDING, submitted_at: "{now}"}
          errors:                       # the caller gets the spec's user_facing_message for the code
            - {status: 402, code: mcp_insufficient_balance}
            - {status: 400, body_matches: "(?i)receipt", code: mcp_invalid_receipt}

        get_expense:
          request: GET /api/v1/expense/{args.expense_id}
          result:                       # unlisted fields, such as the receipt's URL, are not returned
            expense_id: "{body.id}"
            employee: "{body.employeeId}"
            amount: "{body.amount}"
            status: "{body.status}"
            notes: "{body.notes}"

        approve_expense:
          request: POST /api/v1/expense/{args.expense_id}/approve
          result: {expense_id: "{body.id}", status: "{body.status}", approved_by: "{token.sub}"}
