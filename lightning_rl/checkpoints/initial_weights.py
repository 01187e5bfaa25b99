"""Starting a model from the weights of another run, which may be of another algorithm."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.checkpoints.format import COUNTERS, SECTION, PathLike, activations, read_checkpoint
from lightning_rl.datasets.fitting import categories_of
from lightning_rl.errors import UsageError
from lightning_rl.policy import Actor, SquashedActor
from lightning_rl.policy.exploration import TanhActor
from lightning_rl.spaces import Group, Space, Spaces
from lightning_rl.state import State

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm

# A log seldom quite reaches an env's bounds. They count as its own if each is within this many half-widths.
NEARLY_THE_SAME_BOUNDS = 0.1


@dataclass(frozen=True)
class Origin:
    """What a run needs to know about the weights that it starts from.

    Attributes:
        from_log: Whether they were trained, but never in an env.
        words: The words that they learned for each column of categories.
        fresh: The networks that did not fit, and start afresh.
    """

    from_log: bool = False
    words: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    fresh: Sequence[str] = ()


def learned_from_log(updates: int, frames: int) -> bool:
    """Whether weights with these counts were trained, but never in an env."""
    return updates > 0 and frames == 0


def copy_weights(model: "Algorithm", path: PathLike | Mapping[str, PathLike]) -> Origin:
    """Load the actors from a checkpoint, and each other network that fits whole.

    An actor parameter outside its network, such as a Normal's deviation, may be missing from the file.

    Args:
        path: A checkpoint, or one for each of some teams. Then only those teams' actors are loaded.
    """
    if isinstance(path, Mapping):
        for team, own in path.items():
            _copy_team(model, team, own)
        return Origin()
    checkpoint = read_checkpoint(path)
    weights, fresh = _fitting_weights(model, checkpoint, path)
    model.load_state_dict(weights)
    from_log = learned_from_log(*(int(checkpoint["state_dict"].get(name, 0)) for name in ("updates", "frames")))
    return Origin(from_log, categories_of(Spaces.from_dict(checkpoint[SECTION]["spaces"])), fresh)


def _copy_team(model: "Algorithm", team: str, path: PathLike) -> None:
    groups, checkpoint = model.spaces.groups, read_checkpoint(path)
    places = [place for place, group in enumerate(groups) if team == (group.team or group.name)]
    if not (places and model.spaces.multi_agent):
        known = ", ".join(dict.fromkeys(group.team or group.name for group in groups)) or "one agent, so give one path"
        raise UsageError(f"The model has no team {team!r}. It has {known}.")
    saved = Spaces.from_dict(checkpoint[SECTION]["spaces"])
    for place in places:
        source = _counterpart(groups[place], saved, path)
        weights, layers = (
            {
                name.replace(f"actors.{source}.", f"actors.{place}.", 1): value
                for name, value in named.items()
                if name.startswith(f"actors.{source}.")
            }
            for named in (checkpoint["state_dict"], checkpoint[SECTION]["activations"])
        )
        others = {name: x for name, x in model.state_dict().items() if not name.startswith(f"actors.{place}.")}
        alone = {"state_dict": others | weights, SECTION: checkpoint[SECTION] | {"activations": layers}}
        model.load_state_dict(_fitting_weights(model, alone, path, {place: saved.groups[source]})[0])


def _counterpart(group: Group, saved: Spaces, path: PathLike) -> int:
    """Return the place of the saved group that has a group's agents, or else its name, or else is the only one."""
    places = range(len(saved.groups))
    by_agents = [place for place in places if set(saved.groups[place].agents) & set(group.agents)]
    by_name = [place for place in places if saved.groups[place].name == group.name]
    for found in (by_agents, by_name, places):
        if len(found) == 1:
            return found[0]
    raise UsageError(
        f"{path} has no one group for {group.name!r}, but {', '.join(each.name for each in saved.groups)}. Give the "
        "team, or its agents, the names that they had there."
    )


def can_start_from(model: "Algorithm", checkpoint: State) -> bool:
    """Whether a model that is built could take a checkpoint as its `initial_weights`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _fitting_weights(model, checkpoint, "")
    except UsageError:
        return False
    return True


def _fitting_weights(
    model: "Algorithm", checkpoint: State, path: PathLike, groups: Mapping[int, Group] | None = None
) -> tuple[dict[str, Tensor], list[str]]:
    """Return all of the model's weights, and the networks that keep theirs. `groups` has each saved actor's."""
    saved, own = dict(checkpoint["state_dict"]), model.state_dict()
    every = Spaces.from_dict(checkpoint[SECTION]["spaces"]).groups[: len(model.actors)]
    for index, group in groups.items() if groups else enumerate(every):
        actor = model.actors[index]
        _check_columns(path, group, actor.group)
        _check_scaling(path, _saved_scaling(checkpoint, index), group, actor)
        if f"actors.{index}.log_std" in saved:
            _keep_critic_inputs(saved, model, index, group.action)
        _keep_env_units(saved, f"actors.{index}.", group.action, actor.group.action)
        _keep_squashing(saved, f"actors.{index}.", actor)
    _keep_value_units(saved, own)
    flags = {name: saved.pop(name) for name in list(saved) if name.endswith(".cloned")}
    own = {name: value for name, value in own.items() if not name.endswith(".cloned")}
    unfit = {name for name in own if name not in saved or saved[name].shape != own[name].shape}
    unused = {name for name in saved if name.startswith("actors.") and name not in own}
    for name in sorted(unfit | unused):
        outside_the_network = name.count(".") == 2 and not (name in saved and name in own)
        if name.startswith("actors.") and not outside_the_network:
            there, here = (tuple(weights[name].shape) if name in weights else "missing" for weights in (saved, own))
            raise UsageError(
                f"The actor in {path} does not fit this model: {name} is {there} there and {here} here. "
                "Use the same actor network and spaces."
            )
    theirs, ours = checkpoint[SECTION]["activations"], activations(model)
    other = sorted(name for name in theirs.keys() & ours.keys() if theirs[name] != ours[name])
    for name in other:
        if name.startswith("actors."):
            raise UsageError(
                f"The actor in {path} has {theirs[name]} activations, and this model's has {ours[name]}. "
                "Use the same actor network."
            )
    fresh = {name.partition(".")[0] for name in (*unfit, *other)} - {"actors", *COUNTERS}
    chosen = {name: saved[name] for name in own.keys() - unfit if name.partition(".")[0] not in {*fresh, *COUNTERS}}
    return own | chosen | flags, sorted(fresh - {"reward_unit"})


def _check_columns(path: PathLike, old: Group, new: Group) -> None:
    theirs, ours = ([leaf.name for leaf in group.action.leaves] for group in (old, new))
    if theirs != ours and len(theirs) > 1 < len(ours):
        raise UsageError(
            f"The weights in {path} give the parts of an action as {theirs}, and this model as {ours}. If they were "
            "learned from a log, train them with this env as the eval_env."
        )
    for role, then, now in (
        ("observations", old.observation[0], new.observation[0]),
        ("actions", old.action, new.action),
    ):
        then.check_order(now.columns, role, f"The data for the weights in {path}")
        then.check_codes(now, "this run's env or log")
        if then.categories and now.categories and then.categories != now.categories:
            words = {name: list(each) for name, each in then.categories}
            raise UsageError(f"The weights in {path} learned other words. Give the data categories: {words}.")


def _change_of_units(old: Space, new: Space) -> tuple[Tensor, Tensor] | None:
    """Return the ratio and the shift that restate an action against other bounds, if those differ."""
    then, now = old.reals, new.reals
    if then is None or now is None or then.size != now.size or np.allclose(then.scaling, now.scaling):
        return None
    ratio, shift = then.scaling[1] / now.scaling[1], (then.scaling[0] - now.scaling[0]) / now.scaling[1]
    return torch.tensor(ratio).float(), torch.tensor(shift).float()


def _keep_critic_inputs(weights: dict[str, Tensor], model: "Algorithm", index: int, old: Space) -> None:
    """Let critics value actions in new bounds as before. Where no first layer can undo the change, they are dropped."""
    change = _change_of_units(old, model.spaces.groups[index].action)
    if change is None or not (critics := getattr(model, "q_critics", None)):
        return
    ratio, shift = change
    for number, critic in enumerate(critics[index]):
        name, first = next((name, x) for name, x in critic.tower.named_modules() if list(x.parameters(recurse=False)))
        matrix, bias = (f"critics.{index}.{number}.tower.{name}.{part}" for part in ("weight", "bias"))
        plain = isinstance(first, nn.Linear) and name in ("body.0", "head") and critic.memory is None
        if not (plain and matrix in weights and bias in weights):
            weights.pop(matrix, None)
            continue
        on_action = weights[matrix][:, -old.size :] / ratio
        weights[matrix] = torch.cat([weights[matrix][:, : -old.size], on_action], 1)
        weights[bias] = weights[bias] - on_action @ shift


def _keep_value_units(weights: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Let critics give the same values where only one of the two models has `normalize_rewards`."""
    heads = [name for name in weights if re.fullmatch(r"(critics\.\d+\.\d+|state_value)\.tower\.head\.\w+", name)]
    if "reward_unit" in own and heads:
        weights.setdefault("reward_unit", torch.ones(()))
    elif unit := weights.get("reward_unit"):
        weights |= {name: weights[name] * unit for name in heads}


def _saved_scaling(checkpoint: State, index: int) -> str | None:
    """Return how a saved actor scaled its observations, or None where only a user's own class knows."""
    if f"actors.{index}.encoder.moments.count" in checkpoint["state_dict"]:
        return "running"
    saved = checkpoint[SECTION]["model"]
    saved = saved["init_args"]["algorithm"] if saved["class_path"] == "lightning_rl.Federated" else saved
    default = "bounds" if saved.get("class_path", "").startswith("lightning_rl.") else None
    return saved.get("init_args", {}).get("observation_scaling", default)


def _check_scaling(path: PathLike, then: str | None, old: Group, actor: Actor) -> None:
    """Name the `observation_scaling` under which the weights get the inputs that they learned on."""
    now, new = getattr(getattr(actor, "encoder", None), "scaling", None), actor.group
    learned, plain = _scaling_map(then, old), _scaling_map("none", old)
    if None in (then, now) or plain != _scaling_map("none", new) or learned == _scaling_map(now, new):
        return  # Observations of another size show in the weights' shapes.
    fitting = [name for name in (then, "none") if _scaling_map(name, new) == learned]
    cause = f"The actor in {path} learned under another observation scaling"
    advice = f"Give this model observation_scaling={[*fitting, then][0]!r}."
    if "running" in (then, now):  # The statistics are among the weights.
        raise UsageError(f"{cause}. {advice}")
    advice = advice if fitting else "Its bounds were not this env's."
    warnings.warn(f"{cause}, so this model's first actions differ. {advice}", stacklevel=1)


def _scaling_map(scaling: str | None, group: Group) -> list[object]:
    """Return the centre and the half-width of each real number that a group observes, or that they are running."""
    reals = [part for part in group.observation if part.continuous and not part.is_image]
    if scaling == "bounds":
        return [pair for part in reals for pair in zip(*part.scaling, strict=True)]
    return [scaling if scaling == "running" else (0, 1)] * sum(part.size for part in reals)


def _keep_env_units(weights: dict[str, Tensor], actor: str, old: Space, new: Space) -> None:
    """Rescale a Normal policy from other action bounds, such as a log's, so that it gives the same actions."""
    if (change := _change_of_units(old, new)) is None:
        return
    ratio, shift = change
    if f"{actor}log_std" not in weights:
        if old.deciles and ((ratio - 1).abs() + shift.abs()).max() > NEARLY_THE_SAME_BOUNDS:
            raise UsageError(
                f"The initial weights act within a log's range, {old}, and in {new} they would give other actions. "
                "Train them with the env as the eval_env, which gives them its bounds, or on both logs at once."
            )
        warnings.warn(
            f"The initial weights acted in {old}. Their actions are stretched to {new}. If they were learned from a "
            "log, train them with this env as the eval_env, which gives them its bounds.",
            stacklevel=1,
        )
        return
    weights[f"{actor}log_std"] = weights[f"{actor}log_std"] + ratio.log()
    logits = torch.zeros(old.mask_size)  # Those of any choices come last, and stay as they are.
    ratio, shift = torch.cat([ratio, logits + 1]), torch.cat([shift, logits])
    for matrix, name in _heads(weights, actor):
        weights[matrix], weights[name] = weights[matrix] * ratio[:, None], weights[name] * ratio + shift


def _keep_squashing(weights: dict[str, Tensor], prefix: str, actor: Actor) -> None:
    """Let an actor that squashes with `tanh` give the actions of a Normal policy, which does not."""
    if not actor.group.action.continuous:
        return
    if not isinstance(actor, TanhActor):
        if f"{prefix}epsilon" in weights and weights.pop(f"{prefix}cloned", None) is None:
            warnings.warn("The initial weights acted through tanh, so this model's first actions differ.", stacklevel=1)
    elif (log_std := weights.get(f"{prefix}log_std")) is not None:
        weights[f"{prefix}cloned"] = torch.tensor(True)
        for matrix, bias in _heads(weights, prefix) if isinstance(actor, SquashedActor) else ():
            weights[matrix] = torch.cat([weights[matrix], torch.zeros_like(weights[matrix])])
            weights[bias] = torch.cat([weights[bias], log_std.reshape(-1, log_std.shape[-1])[0]])


def _heads(weights: dict[str, Tensor], actor: str) -> list[tuple[str, str]]:
    """Return the names of the matrix and the bias of each of an actor's heads."""
    biases = [name for name in weights if re.fullmatch(rf"{actor}tower(\.members\.\d+)?\.head\.bias", name)]
    return [(name.removesuffix("bias") + "weight", name) for name in biases]
