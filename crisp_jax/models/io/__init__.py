"""Model folders in and out. Every model, ours too, is stored as transformers stores it."""
