"""Pure functions that decide what to do after a fault, and how to prepare for one."""
