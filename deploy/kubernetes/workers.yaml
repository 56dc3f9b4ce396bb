apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  # KEDA sets the replicas.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no spare GPU
  selector:
    matchLabels: {app: headrace-worker}
  template:
    metadata:
      labels: {app: headrace-worker}
    spec:
      enableServiceLinks: false # or the Service `headrace` would set HEADRACE_PORT
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      terminationGracePeriodSeconds: 90 # more than --grace-seconds, so the rest is handed back
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: headrace
          args: [worker, --health-port, "8002", --device, cuda, --grace-seconds, "60"]
          envFrom:
            - configMapRef: {name: headrace}
            - secretRef: {name: headrace}
          ports:
            - {name: health, containerPort: 8002}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe: # once the model is loaded and warm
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
# Only a cache, so that a cold start downloads nothing. An emptyDir works too.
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
