# GPU leases too, for Kubernetes 1.34 or later with NVIDIA's DRA driver.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - claim.yaml
patches:
  - path: share-gpu.yaml
