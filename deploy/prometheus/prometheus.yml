global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Every API process reports the metrics of the whole service, so one address is enough.
  - job_name: headrace
    authorization:
      credentials_file: /run/secrets/admin_key
    static_configs:
      - targets: [api:8000]
