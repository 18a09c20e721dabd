"""Whatever fits something to data: one loop with its checkpoints, and one file a stage.

A stage is a `Job`, which holds the blocks of the config that it reads, and works in a `Run`.
"""
