# Only callward's two ports are open, so the tool server is unreachable even if it listens on every address.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bank
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bank}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {callward-client: bank}
      ports: [{port: 8443}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9464}]
