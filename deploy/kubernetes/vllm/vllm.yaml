apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # A restored server gets what NVIDIA's toolkit has given its own pod, in legacy mode or through
      # CDI: the devices, the mounts in /proc/driver/nvidia, and the driver's libraries, which must
      # be the same. Its old connections to nvidia-persistenced and the like are closed.
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      enableServiceLinks: false # vLLM would take the Service's VLLM_PORT for a setting
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      # Copies gpusnap in, so that the engine's image stays as it is.
      initContainers:
        - name: gpusnap
          image: gpusnap
          command: [cp, -R, /opt/gpusnap/bin, /opt/gpusnap/lib, /opt/gpusnap/share, /gpusnap]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: gpusnap, mountPath: /gpusnap}
      containers:
        - name: vllm
          image: docker.io/vllm/vllm-openai:v0.26.0
          command:
            - /gpusnap/bin/snapctl
            - run
            - --restore=vllm
            - --when-ready=localhost:8000/health
            - --keep=1
          args: [vllm, serve, Qwen/Qwen3-0.6B]
          env:
            # A container cannot see which image it is of. With this, a new template starts cold.
            - name: TEMPLATE_HASH
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['pod-template-hash']"}
            # The image knows no user 1000.
            - {name: USER, value: vllm}
            - {name: HOME, value: /home/vllm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: gpusnap, mountPath: /gpusnap, readOnly: true}
            - {name: agent, mountPath: /run/gpusnap-agent}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
          ports:
            - {name: http, containerPort: 8000}
          # Holds traffic and the other probes back until the dump is made, or the copy has its GPU.
          startupProbe:
            exec:
              command: [/gpusnap/bin/snapctl, status, "1", --timeout=5s]
            timeoutSeconds: 10
            periodSeconds: 1
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
          livenessProbe:
            httpGet: {path: /health, port: http}
      volumes:
        # The agent's socket, which is all that the pod gets of the node.
        - name: agent
          persistentVolumeClaim: {claimName: gpusnap-agent, readOnly: true}
        - {name: gpusnap, emptyDir: {}}
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
