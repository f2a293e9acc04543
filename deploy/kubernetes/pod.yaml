apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-snapshots
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: model
spec:
  automountServiceAccountToken: false
  containers:
    # snapctl is root. The server is not, and nor are its copies.
    - name: serve
      image: gpusnap-example
      command:
        - snapctl
        - serve
        - warm
        - --listen=0.0.0.0:8080
        - --health=0.0.0.0:9000
        - --idle=5m
        - --when-ready=127.0.0.1:8000/generate?prompt=hello
        - --
        - setpriv
        - --reuid=65534
        - --regid=65534
        - --clear-groups
        - python3
        - /opt/model/serve_driver_api.py
      securityContext:
        runAsUser: 0
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
          add:
            - SYS_ADMIN
            - SYS_PTRACE
            - NET_ADMIN
            - SYS_TIME
            - SYS_CHROOT
            # The rest are only for a program that is not root.
            - CHOWN
            - DAC_OVERRIDE
            - KILL
            - SETUID
            - SETGID
            - SETPCAP
        seccompProfile: {type: Unconfined}
        appArmorProfile: {type: Unconfined}
      resources:
        limits:
          nvidia.com/gpu: 1
      volumeMounts:
        - {name: snapshots, mountPath: /snapshots}
      ports:
        - {name: http, containerPort: 8080}
        - {name: health, containerPort: 9000}
      # An HTTP probe of the server's own port would keep it awake.
      readinessProbe:
        httpGet: {port: health}
  volumes:
    - name: snapshots
      persistentVolumeClaim: {claimName: model-snapshots}
