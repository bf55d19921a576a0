# Every key of a configuration. The other keys of `redis` are in schemas.rs, since its forms exclude each other.
listen: 127.0.0.1:8443
secret_file: secret.key
previous_secret_files: [previous.key]
tls: {cert: server.pem, key: server.key, client_ca: ca.pem, crl: [], allow_clients: [agent.test]}
issuers:
  - issuer: https://idp.test
    jwks: jwks.json
    user_claim: oid
    scope_claims: [scp]
    role_claims: groups
    users_only: true
    require_bound_tokens: false
    ca: ca.pem
    proxy: http://127.0.0.1:3128
    unsafe_plaintext: false
audit: {path: audit.jsonl}
state_dir: state
redis: {url: "redis://127.0.0.1", unsafe_volatile: false}
tracing:
  otlp_endpoint: https://127.0.0.1:4318
  tls: {ca: ca.pem, cert: client.pem, key: client.key}
admin: {listen: "127.0.0.1:9464"}
workers: 2
limits:
  request_bytes: 65536
  response_bytes: 1MiB
  buffered_bytes: 1 GB
  json_depth: 64
  connections: 100
  handshake_timeout: 5s
  header_timeout: 5s
  body_timeout: 1m
  shutdown_timeout: 500ms
servers:
  http:
    public_url: https://tools.test/http
    policy: policy.yaml
    lock: tools.lock
    audiences: [bank]
    issuers: ["https://idp.test"]
    allowed_origins: ["https://app.test"]
    scope_refusal: result
    advertised_scopes: [read]
    upstream:
      url: https://localhost/mcp
      socket: mcp.sock
      tls: {ca: ca.pem}
      unsafe_plaintext: false
      unsafe_forward_token: false
      headers:
        X-Version: 2
        X-Api-Key: {file: secrets/key, prefix: "Key "}
      token_exchange:
        url: https://idp.test/token
        client_id: callward
        client_secret: an example
        audience: bank
        resource: https://bank.test
        scopes: [read]
        tls: {ca: ca.pem}
        proxy: http://127.0.0.1:3128
        unsafe_plaintext: false
  stdio:
    public_url: https://tools.test/stdio
    policy: policy.yaml
    upstream:
      kind: stdio
      command: [my-server, --port, 0]
      process: shared
      env: {DEBUG: false}
      directory: .
      max_processes: 4
      idle_timeout: 1h
  rest:
    public_url: https://tools.test/rest
    policy: policy.yaml
    upstream:
      kind: rest
      url: http://127.0.0.1:8080
      specs: [specs/expense-v1.2.json]
      routes:
        submit_expense:
          request: POST /submit
          headers: {X-Tenant: "{token.tenant}"}
          body: "{args}"
          result: "{body}"
          errors: [{status: 400, body_matches: receipt, code: mcp_invalid_receipt}]
        get_expense: {request: "GET /{args.expense_id}", encoded_slashes: true}
        approve_expense: {request: "POST /{args.expense_id}/approve"}
