"""Runs tables of native calls on several threads."""
