"""What users ask for. An operation changes only the database, and the leader carries it out."""
