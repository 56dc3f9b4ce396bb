# These manifests need KEDA, PostgreSQL, a broker, an image built from Dockerfile.gpu, and the
# Secret `headrace`. docs/scaling.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace

resources:
  - api.yaml
  - tasks.yaml
  - migration.yaml
  - workers.yaml
  - autoscaling.yaml

images:
  - name: headrace
    newName: registry.example/headrace
    newTag: 0.1.0

configMapGenerator:
  - name: headrace
    literals:
      - HEADRACE_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct # Keep autoscaling.yaml in step.
      - HEADRACE_MIN_WORKERS=0
      - HEADRACE_MAX_WORKERS=8
      - HEADRACE_COLD_START_SECONDS=120
      - HEADRACE_LOG_FORMAT=json
      - HEADRACE_HEALTH_HOST=0.0.0.0
