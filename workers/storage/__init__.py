"""Files, the hub and the output folder."""
