apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-api
spec:
  replicas: 2
  selector:
    matchLabels: {app: headrace-api}
  template:
    metadata:
      labels: {app: headrace-api}
    spec:
      enableServiceLinks: false # Links to the Service `headrace` would set HEADRACE_PORT.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      terminationGracePeriodSeconds: 30
      containers:
        - name: api
          image: headrace
          args: [api, --host, 0.0.0.0, --port, "8000"]
          envFrom:
            - configMapRef: {name: headrace}
            - secretRef: {name: headrace}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          # A full disk fails /readyz on every pod at once, and then no DELETE could reach one.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # Keep serving until the Service has stopped routing requests to this pod.
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace
spec:
  selector: {app: headrace-api}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: headrace-api}
