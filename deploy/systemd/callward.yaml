# Install this file as /etc/callward/callward.yaml.
listen: 0.0.0.0:8443
secret_file: secret.key
tls: {cert: certs/server.pem, key: certs/server.key, client_ca: certs/ca.pem}
issuers:
  - issuer: https://idp.example.com
state_dir: /var/lib/callward
audit: {path: /var/log/callward/audit.jsonl}
admin: {listen: "127.0.0.1:9464"}
servers:
  bank:
    public_url: https://tools.example.com:8443/mcp
    upstream: {url: "http://127.0.0.1:3001/mcp"}
    policy: policy.yaml
