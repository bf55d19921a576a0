# setup/ is written by `callward init`; see docs/deploying.md.
listen: 0.0.0.0:8443
secret_file: setup/secret.key
tls: {cert: setup/certs/server.pem, key: setup/certs/server.key, client_ca: setup/certs/ca.pem}
issuers:
  - issuer: ${ISSUER}
# Redis is on an internal network, with no published port. The bank shares that network, so set a Redis
# password if you do not trust the tool server.
redis: {url: "redis://redis:6379", unsafe_plaintext: true}
audit: {path: setup/audit.jsonl}
tracing: {otlp_endpoint: "http://jaeger:4318"}
servers:
  bank:
    public_url: https://localhost:8443/mcp
    upstream: {url: "http://127.0.0.1:3001/mcp"}
    policy: setup/policy.yaml
    lock: setup/tools.lock
