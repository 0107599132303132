apiVersion: apps/v1
kind: Deployment
metadata:
  name: stagewatch-server
spec:
  replicas: 2
  # No old server may run on a migrated database. Workers train on through the gap.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/component: server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: stagewatch-server
          env:
            - name: STAGEWATCH_DATABASE_URL
              valueFrom: {secretKeyRef: {name: stagewatch-server, key: database-url}}
            - name: STAGEWATCH_TOKEN
              valueFrom: {secretKeyRef: {name: stagewatch-server, key: admin-token}}
          ports:
            - {name: http, containerPort: 8470}
          # Ten minutes for a migration.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # Not /healthz: a restart does not bring a database back.
          livenessProbe:
            tcpSocket: {port: http}
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/stagewatch}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: stagewatch-server
spec:
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: http, port: 8470, targetPort: http}
