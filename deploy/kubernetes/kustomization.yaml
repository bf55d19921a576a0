apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tools
resources:
  - certificates.yaml
  - deployment.yaml
  - network-policy.yaml
  - service.yaml
images:
  - {name: callward, newName: registry.example.com/callward, newTag: 0.1.0}
configMapGenerator:
  - name: bank-callward
    files: [callward.yaml, policy.yaml]
    # The name stays the same, so a new policy is reloaded in place and no pod restarts.
    options: {disableNameSuffixHash: true}
