"""The kernel for tree ensembles."""
