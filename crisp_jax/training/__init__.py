"""Whatever fits something to data: one loop with its checkpoints, and one file an objective.

Each stage is a function of a config and a workdir, and continues where it stopped.
"""
