# Leases in host memory, for Kubernetes 1.29 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
# The ConfigMap's name follows its contents, so a change to them changes the Deployment.
configMapGenerator:
  - {name: tensorlease, files: [tensorlease.yaml]}
# Point these at your registry.
images:
  - {name: tensorlease, newName: registry.example.com/tensorlease, newTag: 0.2.0}
  - {name: app, newName: registry.example.com/app, newTag: "1"}
