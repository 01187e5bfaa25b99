"""Replaced by `models.describe_model`."""


def describe_actors(actors: object, section: object) -> None:
    """Describe nothing."""
