"""What the properties of the CPU backend share."""
