# For the administrator, once for each namespace: name it here, and
#   kubectl apply -k deploy/kubernetes/access
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources: [socket.yaml]
replacements:
  - source: {kind: PersistentVolumeClaim, fieldPath: metadata.namespace}
    targets:
      - select: {kind: PersistentVolume}
        fieldPaths: [spec.claimRef.namespace]
      - select: {kind: PersistentVolume}
        fieldPaths: [metadata.name]
        options: {delimiter: ., index: 1}
