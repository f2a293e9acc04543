# For a user: kubectl apply -n NAMESPACE -k deploy/kubernetes/vllm
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [vllm.yaml]
images:
  - {name: gpusnap, newName: registry.example.com/gpusnap, newTag: 0.2.0}
