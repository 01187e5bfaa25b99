"""Bringing what an earlier release stored into the present format. Format 1 is commit 94a387b's, and 2 is a147960's."""

from collections.abc import Mapping

from lightning_rl.policy.wrappers import wrappers_in_config
from lightning_rl.state import State


def migrate(checkpoint: State, section: State) -> None:
    """Change a checkpoint, and our `section` of it, in place."""
    if section["format"] == 1:
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {_present_name(name, weights): value for name, value in weights.items()}
        section["activations"] = {_present_name(name, weights): x for name, x in section.get("activations", {}).items()}
    section["spaces"].setdefault("wrappers", wrappers_in_config(section.get("config")))
    if "settled" in section:
        section["counters"] = section.pop("settled")


def migrate_client(state: State) -> State:
    """Return the saved state of a federation's client."""
    return {"counters" if name == "settled" else name: value for name, value in state.items()}


def _present_name(name: str, weights: Mapping[str, object]) -> str:
    """Rename the image encoders of a tower, which format 1 called "eyes". A tower is known by its head."""
    tower, eyes, rest = name.partition(".eyes.")
    return f"{tower}.image_encoders.{rest}" if eyes and f"{tower}.head.bias" in weights else name
