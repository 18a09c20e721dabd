"""From responses to rewards: splitting, scoring, calibration and mixing.

The formulas are pure functions of arrays. Fitting a scorer belongs in `training`.
"""
