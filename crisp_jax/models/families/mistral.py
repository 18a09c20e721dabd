"""Mistral, which has a sliding window in every layer or in none."""

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.families.standard import Config, standard

NAME = "Mistral"


def architecture(config: Config) -> Architecture:
    return standard(config)
