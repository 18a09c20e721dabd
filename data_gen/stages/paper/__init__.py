"""The stages as the CRISP paper has them, where they differ from the default recipe."""
