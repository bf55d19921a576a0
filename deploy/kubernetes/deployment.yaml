apiVersion: apps/v1
kind: Deployment
metadata:
  name: bank
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: bank}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bank}
      annotations: {kubectl.kubernetes.io/default-container: callward}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # This covers 5 seconds of preStop, up to 25 of draining, the last audit records and the tool server's shutdown.
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}

      # The tool server is an init container, so that it starts before callward and stops after callward has drained.
      # Replace it with your own, which must listen only on loopback.
      initContainers:
        - name: tool-server
          restartPolicy: Always
          image: callward
          args: [demo, --bank, "127.0.0.1:3001"]
          resources:
            requests: {cpu: 50m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}

      containers:
        - name: callward
          image: callward
          ports:
            - {name: https, containerPort: 8443}
            - {name: admin, containerPort: 9464}
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: bank-callward, key: redis-password}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
          lifecycle:
            # New connections arrive until every node has removed the pod from its endpoints.
            preStop: {sleep: {seconds: 5}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            # This exceeds three times `limits.buffered_bytes`, so that excess load is refused before an OOM kill.
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Do not use subPath: a file mounted that way is not updated when a certificate is renewed.
            - {name: settings, mountPath: /etc/callward, readOnly: true}

      volumes:
        - name: settings
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: bank-callward}
              - secret:
                  name: bank-callward
                  items: [{key: secret.key, path: secret.key}]
              - secret:
                  name: bank-tls
                  items:
                    - {key: tls.crt, path: certs/server.pem}
                    - {key: tls.key, path: certs/server.key}
                    - {key: ca.crt, path: certs/ca.pem}
