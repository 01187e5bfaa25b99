"""Which of a TorchRL env's action keys belong to one group of agents."""

from torchrl.envs import EnvBase

from lightning_rl.policy.module import as_key
from lightning_rl.tensors import Key


def group_action_keys(env: EnvBase) -> dict[Key, dict[Key, Key]]:
    """Return each group's action keys by their path within its action. A group that has only one has the path `()`.

    A group is known by the key of its whole action, whose parent holds the group's other entries.
    """
    by_place: dict[Key, list[Key]] = {}
    for key in map(as_key, env.action_keys):
        place = key[: key.index("action")] if "action" in key else key[:-1]
        has_agents = place and len(env.full_action_spec[place].shape) == 2
        by_place.setdefault(place if has_agents else (), []).append(key)
    groups: dict[Key, dict[Key, Key]] = {}
    for place, keys in by_place.items():
        if len(keys) == 1:
            groups[keys[0]] = {(): keys[0]}
        else:
            skipped = len(place) + all(key[len(place)] == "action" for key in keys)
            groups[*place, "action"] = {key[skipped:]: key for key in keys}
    return groups
