apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  template:
    spec:
      # CUDA IPC needs one PID and one IPC namespace. A pod always shares the latter.
      shareProcessNamespace: true
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: one-gpu}
      initContainers:
        - name: triton
          resources:
            limits: {nvidia.com/gpu: null}
            claims: [{name: gpu}]
        - name: tensorlease
          resources:
            claims: [{name: gpu}]
      containers:
        - name: app
          resources:
            claims: [{name: gpu}]
