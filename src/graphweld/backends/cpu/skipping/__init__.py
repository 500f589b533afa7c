"""The analyses behind the properties that skip rows."""
