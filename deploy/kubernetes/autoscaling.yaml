apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: headrace-worker
spec:
  scaleTargetRef:
    name: headrace-worker
  minReplicaCount: 0
  maxReplicaCount: 100 # The effective limit is HEADRACE_MAX_WORKERS.
  pollingInterval: 5
  # Headrace already delays scaling down, so the cooldown and stabilization window are short.
  cooldownPeriod: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 0
        scaleUp:
          policies:
            - {type: Pods, value: 100, periodSeconds: 15}
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://headrace.headrace.svc/v1/queues
        valueLocation: 'models.#(model=="HuggingFaceTB/SmolLM2-360M-Instruct").desired_workers'
        targetValue: "1"
        authMode: bearer
      authenticationRef:
        name: headrace
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: headrace
spec:
  secretTargetRef:
    - {parameter: token, name: headrace, key: HEADRACE_ADMIN_KEY}
