apiVersion: 1
providers:
  - name: Efface
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
