"""Combiners and linear probes, in NumPy. `predict` alone needs torch, and is imported by name."""

from clipviz.ensemble.methods import METHODS
from clipviz.ensemble.saving import load, save
from clipviz.ensemble.trainer import Recipe, Trainer

__all__ = ["METHODS", "Recipe", "Trainer", "load", "save"]
