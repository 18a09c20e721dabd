"""The decoder and its heads, packs, attention kernels, tokenizers, and model folders in and out.

Shapes use the same letters everywhere: B prompts, G responses a prompt, P and R their lengths,
N packs of T tokens, S slots, D width, H heads, K a head's size and V vocabulary.
"""
