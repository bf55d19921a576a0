apiVersion: v1
kind: Service
metadata:
  name: bank
spec:
  selector: {app.kubernetes.io/name: bank}
  # An MCP session exists in only one tool server, so a client must always reach the same pod.
  sessionAffinity: ClientIP
  ports:
    - {name: https, port: 443, targetPort: https}
