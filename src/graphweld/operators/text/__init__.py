"""The operators on strings."""
