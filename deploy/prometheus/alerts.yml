groups:
  - name: headrace
    rules:
      - alert: HeadraceDown
        expr: absent(headrace_survey_timestamp_seconds)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No API process answers the scrape. It, its database or the scraper's key has gone.

      - alert: HeadraceTasksDown
        expr: time() - max(headrace_survey_timestamp_seconds) > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No `headrace tasks` is running, so nothing is dispatched and the metrics stand still.

      - alert: HeadraceDiskFull
        expr: max(headrace_disk_full) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database's disk is full, so new work is refused. Delete files, or enlarge the disk.

      - alert: HeadraceNoWorker
        expr: max by (model) (headrace_desired_workers) > 0 and max by (model) (headrace_workers) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} needs a worker and has none."

      - alert: HeadraceShortOfWorkers
        expr: max by (model) (headrace_desired_workers) > (max by (model) (headrace_workers) > 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer workers than its deadlines need."

      - alert: HeadraceMissingLatencyTarget
        expr: >
          sum by (model, priority) (rate(headrace_jobs_against_target_total{target="missed"}[15m]))
          / sum by (model, priority) (rate(headrace_jobs_against_target_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of {{ $labels.model }}'s {{ $labels.priority }} jobs miss their target."

      - alert: HeadraceSheddingJobs
        expr: sum by (model, code) (rate(headrace_jobs_shed_total{code!="rate_limit_exceeded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs for {{ $labels.model }} are being refused with {{ $labels.code }}."

      - alert: HeadraceJobsFailing
        expr: >
          sum by (model) (rate(headrace_jobs_ended_total{model!="",status=~"failed|expired"}[15m]))
          / sum by (model) (rate(headrace_jobs_ended_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of {{ $labels.model }}'s jobs fail or expire."

      - alert: HeadraceWebhooksLate
        expr: histogram_quantile(0.5, sum by (le) (rate(headrace_webhook_lag_seconds_bucket[15m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most webhooks arrive over a minute after their event.
