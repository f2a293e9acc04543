apiVersion: v1
kind: Namespace
metadata:
  name: gpusnap
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
  namespace: gpusnap
spec:
  selector:
    matchLabels: {app: gpusnap-agent}
  # The new agent takes the socket over, and the old one finishes what it has begun.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: gpusnap-agent}
    spec:
      hostPID: true
      terminationGracePeriodSeconds: 1800
      runtimeClassName: nvidia
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: agent
          image: gpusnap
          command: [snapctl, agent, --remote=$(REMOTE)]
          env:
            # It loads memory into the pods' GPUs, and takes none away from them.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          envFrom:
            # REMOTE, and rclone's variables for it.
            - secretRef: {name: remote}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: run, mountPath: /run}
            - {name: socket, mountPath: /run/gpusnap-agent}
            - {name: stores, mountPath: /var/lib/gpusnap/agent}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: containers, mountPath: /var/log/containers, readOnly: true}
      volumes:
        # CRIU caches what it learns of the kernel there, but only in memory.
        - {name: run, emptyDir: {medium: Memory}}
        - name: socket
          hostPath: {path: /run/gpusnap-agent, type: DirectoryOrCreate}
        - name: stores
          hostPath: {path: /var/lib/gpusnap/agent, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # Where the kubelet says which namespace each container is of. The agent takes the
        # container's id from the caller's cgroup, and the namespace from the name of its link here.
        # A pod can write neither. A pod with no such link is not served. The kubelet cuts the name
        # short if those of the pod, the namespace and the container add up to over 184 characters.
        - name: containers
          hostPath: {path: /var/log/containers, type: Directory}
