"""One controller for each job: its state machine, Ray actor and journal."""
