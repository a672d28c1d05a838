apiVersion: 1
providers:
  - {name: keyway, options: {path: /var/lib/grafana/dashboards}}
