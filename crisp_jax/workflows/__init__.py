"""Whole commands, as functions. Only these see a whole config."""
