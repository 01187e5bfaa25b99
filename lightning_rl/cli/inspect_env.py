"""`lightning-rl inspect ENV`."""

from collections.abc import Sequence
from contextlib import closing

import lightning_rl.algorithms
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import map_env_values
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import UsageError
from lightning_rl.results.reports import Report
from lightning_rl.settings.classes import build_value
from lightning_rl.spaces import Spaces, describe_parts


def inspect_env(env: str, kwargs: dict[str, object], dropped: Sequence[str] = ()) -> Report:
    """Return an env's groups, spaces and step limit, and the algorithms that can learn in it."""
    with closing(EnvMaker(env, map_env_values(build_value, kwargs), drop_observations=dropped).open(1, seed=0)) as envs:
        spaces = envs.spaces
    groups = [
        {
            "name": group.name,
            "agents": list(group.agents),
            "observation": describe_parts(group.observation),
            "action": str(group.action),
            "action_masks": group.masked,
        }
        for group in spaces.groups
    ]
    return {
        "env": envs.name,
        "groups": groups,
        "state": describe_parts(spaces.state) or None,
        "turn_based": spaces.turn_based,
        "step_limit": envs.traits.step_limit,
        "algorithms": [name for name in lightning_rl.algorithms.__all__ if _fits(name, spaces)],
    }


def _fits(name: str, spaces: Spaces) -> bool:
    cls = getattr(lightning_rl.algorithms, name)
    if not issubclass(cls, Algorithm) or cls.data_module != "RolloutDataModule":
        return False
    try:
        cls().build(spaces)
    except UsageError:
        return False
    return True


def describe_env(report: Report) -> str:
    """Word the report of `inspect_env`."""
    lines = [f"{report['env']}, turn-based" if report["turn_based"] else report["env"]]
    for group in report["groups"]:
        indent = "  " if group["agents"] else ""
        masks = ", with masks" if group["action_masks"] else ""
        if group["agents"]:
            lines.append(f"group {group['name']}: {', '.join(group['agents'])}")
        lines.append(f"{indent}observation: {group['observation']}")
        lines.append(f"{indent}action: {group['action']}{masks}")
    if report["groups"][0]["agents"]:
        lines.append(f"state: {report['state'] or 'none; a central critic sees the joined observations'}")
    lines.append(f"step limit: {report['step_limit'] or 'none known'}")
    return "\n".join([*lines, f"algorithms: {', '.join(report['algorithms'])}"])
