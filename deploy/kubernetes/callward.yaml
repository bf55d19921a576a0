# With no `audit.path`, records go to standard output.
listen: 0.0.0.0:8443
secret_file: secret.key
tls: {cert: certs/server.pem, key: certs/server.key, client_ca: certs/ca.pem}
issuers:
  - issuer: https://idp.example.com
# Replicas share their rate limits and idempotency keys here. Idempotency keys need `maxmemory-policy noeviction`, and an
# append-only file or a connected replica; see docs/store.md.
redis: {url: "rediss://redis.example.com:6379", password: "${REDIS_PASSWORD}"}
tracing: {otlp_endpoint: "http://jaeger.monitoring.svc:4318"}
admin: {listen: "0.0.0.0:9464"}
limits: {buffered_bytes: 256MiB}
servers:
  bank:
    public_url: https://bank.tools.svc/mcp
    upstream: {url: "http://127.0.0.1:3001/mcp"}
    policy: policy.yaml
