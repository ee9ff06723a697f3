"""The HTTP API, the dashboard and the metrics: a thin layer over the client."""
