"""What a run stores beside its models: results, each stage's record and lock, and metrics."""
