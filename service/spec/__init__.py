"""The job spec: schema, loading, validation and resolving auto."""
