# A weather tool on an upstream that accepts POST /mcp/invoke. `serve` requires your own secret, certificates and issuer.
listen: 127.0.0.1:8443
secret_file: secret.key                 # at least 32 random bytes, identical on every replica
tls: {cert: certs/server.pem, key: certs/server.key, client_ca: certs/ca.pem}
issuers:
  - issuer: https://idp.example.com
    jwks: certs/jwks.json
audit: {path: audit.jsonl}
servers:
  weather:
    public_url: https://tools.example.com/mcp
    policy: policy.yaml
    upstream:
      kind: invoke
      url: http://127.0.0.1:8080/mcp    # the base URL; /invoke is appended
      specs: [specs/]                   # new files load without a restart; each tool also needs a rule in policy.yaml
