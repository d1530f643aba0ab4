"""Ray: the embedded cluster, nodes and reservations."""
