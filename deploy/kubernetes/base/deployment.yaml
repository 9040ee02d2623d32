# Each pod has a Triton, a daemon and your program. The first two are native sidecars: they start in
# this order before the program does, and stop in reverse after it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  # There is no `replicas`, which `kubectl apply` would restore after any scaling.
  # An old pod goes first, since its successor may need its GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: inference}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inference}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        # The daemon's group, whose members may connect.
        supplementalGroups: [10001]

      initContainers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:26.07-py3
          restartPolicy: Always
          args:
            - tritonserver
            - --model-repository=/models
            - --allow-client-shm=true
            # Whoever can list Triton's regions can read any lease. So these ports stay inside the
            # pod, and the list takes a key.
            - --grpc-address=127.0.0.1
            - --http-address=127.0.0.1
            - --grpc-restricted-protocol=shared-memory:lease-key=$(LEASE_KEY)
            - --http-restricted-api=shared-memory:lease-key=$(LEASE_KEY)
            - --metrics-address=0.0.0.0
          env:
            - name: LEASE_KEY
              valueFrom:
                secretKeyRef: {name: lease-key, key: key}
          ports:
            - {name: triton-metrics, containerPort: 8002}
          startupProbe:
            exec:
              command: [curl, --fail, --silent, "http://127.0.0.1:8000/v2/health/ready"]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            exec:
              command: [curl, --fail, --silent, "http://127.0.0.1:8000/v2/health/live"]
            timeoutSeconds: 10
            # A hung process ignores SIGTERM, and would be given the pod's 90 s.
            terminationGracePeriodSeconds: 2
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: "1"}
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models, readOnly: true}

        - name: tensorlease
          image: tensorlease
          restartPolicy: Always
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            exec:
              command: [tensorlease, health, --live]
            periodSeconds: 1
            timeoutSeconds: 6
            failureThreshold: 30
          # --live ignores Triton and quotas, which a restart of the daemon would not mend.
          livenessProbe:
            exec:
              command: [tensorlease, health, --live]
            periodSeconds: 5
            timeoutSeconds: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            exec:
              command: [tensorlease, health, --ready]
            periodSeconds: 5
            timeoutSeconds: 6
          # The leases count against this container: keep its memory above the volume's size.
          resources:
            requests: {cpu: 500m, memory: 2560Mi}
            limits: {memory: 2560Mi}
          securityContext:
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: socket, mountPath: /run/tensorlease}
            - {name: config, mountPath: /etc/tensorlease, readOnly: true}
            - {name: lease-key, mountPath: /run/secrets/tensorlease, readOnly: true}

      containers:
        - name: app
          image: app
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 10002
            runAsGroup: 10002
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: socket, mountPath: /run/tensorlease, readOnly: true}

      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        - name: config
          configMap: {name: tensorlease}
        - name: lease-key
          secret: {secretName: lease-key}
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
