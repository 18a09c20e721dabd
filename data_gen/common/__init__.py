"""What both programs need. It imports nothing else of ours."""
