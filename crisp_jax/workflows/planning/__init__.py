"""Says whether a config fits a TPU slice, from shapes alone and with no TPU at hand.

It compiles the trainers' own programs, and runs none of them.
"""
