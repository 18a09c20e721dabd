"""Intervals and measures, in NumPy. Trainers, evaluations and the report all use them."""
