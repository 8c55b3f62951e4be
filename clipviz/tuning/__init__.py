"""Prompt tuning and Dynamic Outlier Regularization. Recipes, finished runs and diagnostics need no torch."""
