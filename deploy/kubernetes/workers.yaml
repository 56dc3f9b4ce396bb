apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  # KEDA sets the replicas.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # There may be no spare GPU for a surge.
  selector:
    matchLabels: {app: headrace-worker}
  template:
    metadata:
      labels: {app: headrace-worker}
    spec:
      enableServiceLinks: false # Links to the Service `headrace` would set HEADRACE_PORT.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      # This exceeds --grace-seconds, so that the worker has time to hand unfinished jobs back.
      terminationGracePeriodSeconds: 90
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: headrace
          args: [worker, --health-port, "8002", --device, cuda, --grace-seconds, "60"]
          envFrom:
            - configMapRef: {name: headrace}
            - secretRef: {name: headrace}
          env:
            - name: HF_TOKEN # Gated models need a Hugging Face token.
              valueFrom:
                secretKeyRef: {name: huggingface, key: HF_TOKEN, optional: true}
          ports:
            - {name: health, containerPort: 8002}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe: # A worker is ready once its model is loaded and warmed up.
            httpGet: {path: /readyz, port: health}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: headrace-models}
---
# This volume only caches models, so that a cold start downloads nothing. An emptyDir works too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headrace-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: headrace-worker}
