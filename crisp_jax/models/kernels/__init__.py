"""Attention on one device: over a packed row, and over a paged cache; in XLA, and for a TPU."""
