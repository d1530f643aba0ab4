"""The decoder, its first weights and its export."""
