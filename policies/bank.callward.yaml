# Sufficient for `callward test`, `explain` and `pin`. For `serve`, add listen, secret_file, tls and issuers.
servers:
  bank:
    public_url: https://tools.example.com/mcp
    upstream: {url: "http://127.0.0.1:3001/mcp"}   # callward demo --bank 127.0.0.1:3001
    policy: bank.yaml
    lock: bank.lock                                # tool schemas for the offline commands
