# A base for your own overlay, which names the images, the storage class and the number of GPUs.
# It expects the secrets stagewatch-server and stagewatch-worker; see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stagewatch
labels:
  - pairs: {app.kubernetes.io/name: stagewatch}
    includeSelectors: true
resources:
  - namespace.yaml
  - server.yaml
  - worker.yaml
