# Defines a CA for this namespace, and one-day certificates that it issues. To use your own CA, keep only the last two
# resources and change their issuerRef.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: self-signed
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: tools-ca
spec:
  isCA: true
  commonName: tools-ca
  secretName: tools-ca
  duration: 43800h
  # The key is reused on renewal, so that certificates issued earlier remain trusted.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: tools-ca
spec:
  ca: {secretName: tools-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: bank
spec:
  secretName: bank-tls
  dnsNames: [bank.tools.svc, bank.tools.svc.cluster.local]
  usages: [digital signature, server auth]
  duration: 24h
  renewBefore: 8h
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8, rotationPolicy: Always}
  issuerRef: {name: tools-ca}
---
# Create one certificate for each agent. Its pod mounts this secret, and has the label `callward-client: bank`.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: agent
spec:
  secretName: agent-tls
  uris: ["spiffe://cluster.local/ns/tools/sa/agent"]
  usages: [digital signature, client auth]
  duration: 24h
  renewBefore: 8h
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8, rotationPolicy: Always}
  issuerRef: {name: tools-ca}
