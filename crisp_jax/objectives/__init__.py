"""Losses as pure functions of arrays. None knows how its tokens were packed."""
