"""Each job has one controller: a state machine, with adapters for Ray and a journal."""
