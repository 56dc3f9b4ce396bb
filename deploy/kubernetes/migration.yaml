# The other parts exit, and are restarted, until this has run.
apiVersion: batch/v1
kind: Job
metadata:
  name: headrace-migrate
spec:
  ttlSecondsAfterFinished: 60 # a Job cannot be changed, so it makes way for the next release's
  template:
    spec:
      enableServiceLinks: false # or the Service `headrace` would set HEADRACE_PORT
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      restartPolicy: OnFailure
      containers:
        - name: migrate
          image: headrace
          args: [migrate]
          envFrom:
            - configMapRef: {name: headrace}
            - secretRef: {name: headrace}
