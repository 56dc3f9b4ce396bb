# The other pods exit, and are restarted, until this Job has migrated the database.
apiVersion: batch/v1
kind: Job
metadata:
  name: headrace-migrate
spec:
  # A Job is immutable, so this one is deleted to make way for the next release's.
  ttlSecondsAfterFinished: 60
  template:
    spec:
      enableServiceLinks: false # Links to the Service `headrace` would set HEADRACE_PORT.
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
