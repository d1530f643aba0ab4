"""From a spec to a run: validating, resolving `auto`, resuming and forking."""
