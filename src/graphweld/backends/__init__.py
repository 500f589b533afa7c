"""The built-in backends: which nodes to rewrite, and which to group for one kernel."""
