# One pod for each GPU node. A pod keeps its name and its spool of undelivered records.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stagewatch-worker
spec:
  replicas: 1
  podManagementPolicy: Parallel
  # A rolling update would stop a run once for each of its nodes.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  serviceName: stagewatch-worker
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause container becomes process 1, and reaps what a killed job leaves.
      shareProcessNamespace: true
      # A minute more than STAGEWATCH_STOP_TIMEOUT, the time that a run has to save.
      terminationGracePeriodSeconds: 960
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        # No probes: it serves nothing, and a wrong liveness verdict would kill a healthy job.
        # The server watches its heartbeats.
        - name: worker
          image: stagewatch-worker
          args: [worker, --address, $(POD_IP), --checkpoint-dir, /shared/checkpoints]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: STAGEWATCH_URL, value: "http://stagewatch-server:8470"}
            - name: STAGEWATCH_TOKEN
              valueFrom: {secretKeyRef: {name: stagewatch-worker, key: token}}
            - {name: HF_HOME, value: /shared/huggingface}
          resources:
            requests: {cpu: "32", memory: 256Gi, nvidia.com/gpu: 8}
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            # Lets py-spy's system calls through seccomp.
            capabilities: {drop: [ALL], add: [SYS_PTRACE]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/stagewatch}
            - {name: shared, mountPath: /var/lib/stagewatch/cache, subPath: cache}
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: stagewatch-shared}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 32Gi}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
---
# Makes the pods' host names resolve, which torch looks up during rendezvous.
apiVersion: v1
kind: Service
metadata:
  name: stagewatch-worker
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: worker}
---
# Checkpoints, data and downloads.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stagewatch-shared
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 2Ti}}
---
# Ranks do not authenticate each other, so only workers may reach workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stagewatch-worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: worker}
