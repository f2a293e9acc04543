# The folder of the agent's socket, on whichever node a pod is. Pod Security forbids a pod to name
# a folder of the node's, but allows it a claim.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: gpusnap-agent.NAMESPACE
spec:
  hostPath: {path: /run/gpusnap-agent, type: Directory}
  claimRef: {name: gpusnap-agent, namespace: NAMESPACE}
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Ki}
  persistentVolumeReclaimPolicy: Retain
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpusnap-agent
spec:
  storageClassName: ""
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Ki}
