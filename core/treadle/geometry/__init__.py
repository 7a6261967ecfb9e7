"""Objects that kernels reach through IDs, each with its queries."""
