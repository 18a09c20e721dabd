"""Where arrays live: the mesh, the partition rules, and work across hosts.

Nothing here knows a model or a loss.
"""
