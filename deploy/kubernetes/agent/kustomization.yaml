# For the administrator, once: kubectl apply -k deploy/kubernetes/agent
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [agent.yaml, read-only-claim.yaml]
images:
  - {name: gpusnap, newName: registry.example.com/gpusnap, newTag: 0.2.0}
