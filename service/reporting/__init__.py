"""What is told of jobs: metrics, charts, webhooks and trackers."""
