"""Region pooling."""
