"""The evaluations of the CRISP paper, and the analyses of a reward model and its judge."""
