"""Writing a model for other tools."""
