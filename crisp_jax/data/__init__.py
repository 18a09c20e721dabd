"""From records to batches of groups: examples, splits, length buckets and grain pipelines.

The planted world is here too. Reading and checking files belongs in `data_gen.records`.
"""
