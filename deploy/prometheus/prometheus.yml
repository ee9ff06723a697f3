# Mount this folder at /etc/prometheus. See docs/how-to/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: efface
    authorization:
      # It holds the output of `efface token create --role viewer --name prometheus`.
      credentials_file: /run/secrets/efface_metrics_token
    static_configs:
      - targets: ["service:8000"]
