"""From records to packs: examples, splits, their order, packed rows and grain pipelines.

The planted world is here too. Reading and checking files belongs in `data_gen.records`.
"""
