"""The arithmetic: each kernel is one call on a GPU, and has a CPU twin behind the same signature."""
