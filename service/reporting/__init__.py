"""What the service tells other systems: Prometheus metrics and webhooks."""
