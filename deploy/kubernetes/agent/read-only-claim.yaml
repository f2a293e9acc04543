# A pod that runs as root could otherwise put a socket of its own in the agent's place.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpusnap-read-only-claim
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    - message: the claim gpusnap-agent needs readOnly
      expression: >-
        object.spec.?volumes.orValue([]).all(volume,
          volume.?persistentVolumeClaim.?claimName.orValue('') != 'gpusnap-agent' ||
          volume.persistentVolumeClaim.?readOnly.orValue(false))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpusnap-read-only-claim
spec:
  policyName: gpusnap-read-only-claim
  validationActions: [Deny]
