"""Samples to embeddings. The only package that runs a CLIP model."""
