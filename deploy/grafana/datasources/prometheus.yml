# Mount deploy/grafana at /etc/grafana/provisioning. See docs/how-to/monitoring.md.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 15s
