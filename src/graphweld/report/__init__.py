"""Measures, compares and explains models, as text, JSON and HTML."""
