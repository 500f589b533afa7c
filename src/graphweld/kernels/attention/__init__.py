"""Attention: spelled out as two products, or as one operator that keeps a cache."""
