"""The process that trains on one device."""
