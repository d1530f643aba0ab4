"""What fills the disks, and removing what nothing needs."""
