apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-tasks
spec:
  replicas: 2 # One replica dispatches, and the other takes over if its lease expires.
  selector:
    matchLabels: {app: headrace-tasks}
  template:
    metadata:
      labels: {app: headrace-tasks}
    spec:
      enableServiceLinks: false # Links to the Service `headrace` would set HEADRACE_PORT.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      terminationGracePeriodSeconds: 30
      containers:
        - name: tasks
          image: headrace
          args: [tasks, --health-port, "8001"]
          envFrom:
            - configMapRef: {name: headrace}
            - secretRef: {name: headrace}
          ports:
            - {name: health, containerPort: 8001}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: health}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-tasks
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: headrace-tasks}
