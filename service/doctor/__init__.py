"""`everstep doctor`: measures a cluster on Ray, and judges the measurements without it."""
