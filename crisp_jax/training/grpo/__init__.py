"""GRPO: `loss` has the formula, `step` the compiled programs, and `trainer` the run.

`programs` binds those programs to a run's models, and `held_out` samples with them to measure.
"""
