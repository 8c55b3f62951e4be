"""Models from one dataset, scored on others that share its classes."""
