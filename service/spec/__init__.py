"""The job spec: its schema, and how a file or a request is read as one."""
