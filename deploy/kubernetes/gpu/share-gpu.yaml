apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  template:
    spec:
      # CUDA IPC needs one PID and one IPC namespace. A pod always shares the latter.
      # It very likely needs one uid too, so all three run as Triton's.
      shareProcessNamespace: true
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: one-gpu}
      initContainers:
        - name: triton
          resources:
            limits: {nvidia.com/gpu: null}
            claims: [{name: gpu}]
        - name: tensorlease
          securityContext: {runAsUser: 1000, runAsGroup: 1000}
          resources:
            claims: [{name: gpu}]
      containers:
        - name: app
          securityContext: {runAsUser: 1000, runAsGroup: 1000}
          resources:
            claims: [{name: gpu}]
