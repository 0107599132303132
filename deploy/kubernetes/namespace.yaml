apiVersion: v1
kind: Namespace
metadata:
  name: stagewatch
  labels:
    # The baseline level forbids the workers' SYS_PTRACE.
    pod-security.kubernetes.io/enforce: privileged
