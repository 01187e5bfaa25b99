"""Starting a model from the weights of another run, which may be of another algorithm."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.checkpoints.format import CONVERTED, COUNTERS, SECTION, activations, read_checkpoint
from lightning_rl.checkpoints.migrations import spelled_out
from lightning_rl.checkpoints.protocols import HasQCritics, Model
from lightning_rl.errors import UsageError
from lightning_rl.files import PathLike
from lightning_rl.networks.normalization import RewardUnits
from lightning_rl.policy import Actor, SquashedActor
from lightning_rl.policy.exploration import TanhActor
from lightning_rl.spaces import Group, Space, Spaces
from lightning_rl.state import State

# A log seldom quite reaches an env's bounds. They count as its own if each is within this many half-widths.
NEARLY_THE_SAME_BOUNDS = 0.1
UNITS = "reward_units."


@dataclass(frozen=True)
class Origin:
    """What a run needs to know about the weights that it starts from.

    Attributes:
        from_log: Whether they were trained, but not on an env's rewards here: on a log, by a teacher or elsewhere.
        categories: Those that they learned for each column that has them.
        fresh: The networks that did not fit, and start afresh.
    """

    from_log: bool = False
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    fresh: Sequence[str] = ()


def learned_from_log(updates: int, frames: int) -> bool:
    """Whether weights with these counts were trained, but never in an env."""
    return updates > 0 and frames == 0


def trained_elsewhere(checkpoint: State) -> bool:
    """Whether `convert` wrote it, of a trained model. Its replay is gone, so a run takes it over as it does a log's."""
    return CONVERTED in checkpoint[SECTION] and int(checkpoint["state_dict"].get("updates", 0)) > 0


def starting_weights(model: Model, path: PathLike | Mapping[str, PathLike]) -> tuple[dict[str, Tensor], Origin]:
    """Return a model's state dict with the actors from a checkpoint, and with each other network that fits whole.

    An actor parameter outside its network, such as a Normal's deviation, may be missing from the file.

    Args:
        path: A checkpoint, or one for each of some teams. Then only those teams' actors are taken.
    """
    if isinstance(path, Mapping):
        weights = model.state_dict()
        for team, own in path.items():
            weights = _with_team(model, weights, team, own)
        return weights, Origin()
    checkpoint = read_checkpoint(path)
    weights, fresh = _fitting_weights(model, checkpoint, path)
    saved = checkpoint["state_dict"]
    from_log = learned_from_log(int(saved.get("updates", 0)), int(saved.get("frames", 0)))
    from_log = from_log or trained_elsewhere(checkpoint) or checkpoint[SECTION].get("imitates", False)
    return weights, Origin(from_log, Spaces.from_dict(checkpoint[SECTION]["spaces"]).categories, fresh)


def _with_team(model: Model, weights: dict[str, Tensor], team: str, path: PathLike) -> dict[str, Tensor]:
    """Return `weights` with one team's actors taken from a checkpoint."""
    groups = model.spaces.groups
    checkpoint = read_checkpoint(path)
    places = [place for place, group in enumerate(groups) if team == (group.team or group.name)]
    if not (places and model.spaces.multi_agent):
        known = ", ".join(dict.fromkeys(group.team or group.name for group in groups)) or "one agent, so give one path"
        raise UsageError(f"The model has no team {team!r}. It has {known}.")
    section = checkpoint[SECTION]
    saved = Spaces.from_dict(section["spaces"])
    for place in places:
        source = _counterpart(groups[place], saved, path)
        others = {name: x for name, x in weights.items() if not name.startswith(f"actors.{place}.")}
        alone = {
            "state_dict": others | _renumbered(checkpoint["state_dict"], source, place),
            SECTION: section | {"activations": _renumbered(section["activations"], source, place)},
        }
        weights, _ = _fitting_weights(model, alone, path, {place: source})
    return weights


def _renumbered(named: Mapping[str, Any], source: int, place: int) -> dict[str, Any]:
    """Return the entries of the actor at `source`, under the names that they have at `place`."""
    old = f"actors.{source}."
    return {f"actors.{place}.{name.removeprefix(old)}": x for name, x in named.items() if name.startswith(old)}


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


def fresh_networks(model: Model, checkpoint: State) -> list[str] | None:
    """Name the networks of a built model that would not get a checkpoint's weights, or return None if it is refused."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _fitting_weights(model, checkpoint, "")[1]
    except UsageError:
        return None


def _fitting_weights(
    model: Model, checkpoint: State, path: PathLike, sources: Mapping[int, int] | None = None
) -> tuple[dict[str, Tensor], list[str]]:
    """Return all of the model's weights, and the networks that keep theirs.

    Args:
        sources: The saved group that each of some actors comes from. By default each comes from that in its own place.
    """
    section = checkpoint[SECTION]
    saved = dict(checkpoint["state_dict"])
    own = {name: values for name, values in model.state_dict().items() if not name.endswith(".cloned")}
    groups = Spaces.from_dict(section["spaces"]).groups
    if sources is None:
        sources = {place: place for place in range(min(len(groups), len(model.actors)))}
    for place, source in sources.items():
        actor = model.actors[place]
        group = groups[source]
        _check_columns(path, group, actor.group)
        _check_scaling(path, section["observation_scalings"][source], group, actor)
        if f"actors.{place}.log_std" in saved:
            _keep_critic_inputs(saved, model, place, group.action)
        _keep_env_units(saved, f"actors.{place}.", group.action, actor.group.action)
        _keep_squashing(saved, f"actors.{place}.", actor)
    _keep_value_units(saved, own, section["model"])
    flags = {name: saved.pop(name) for name in list(saved) if name.endswith(".cloned")}
    unfit = {name for name in own if name not in saved or saved[name].shape != own[name].shape}
    _check_actors_fit(path, saved, own, unfit)
    other = _other_activations(path, section["activations"], activations(model.named_modules()))
    fresh = {name.partition(".")[0] for name in (*unfit, *other)} - {"actors", *COUNTERS}
    chosen = {name: saved[name] for name in own.keys() - unfit if name.partition(".")[0] not in {*fresh, *COUNTERS}}
    return own | chosen | flags, sorted(fresh - {"reward_units"})


def _check_actors_fit(path: PathLike, saved: dict[str, Tensor], own: dict[str, Tensor], unfit: set[str]) -> None:
    unused = saved.keys() - own.keys()
    for name in sorted(unfit | unused):
        outside_the_network = name.count(".") == 2 and not (name in saved and name in own)
        if name.startswith("actors.") and not outside_the_network:
            there, here = (tuple(weights[name].shape) if name in weights else "missing" for weights in (saved, own))
            raise UsageError(
                f"The actor in {path} does not fit this model: {name} is {there} there and {here} here. "
                "Use the same actor network and spaces, with the same privileged and dropped parts."
            )


def _other_activations(path: PathLike, theirs: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    """Return the layers whose activations differ, or refuse them if one is an actor's."""
    other = sorted(name for name in theirs.keys() & ours.keys() if theirs[name] != ours[name])
    for name in other:
        if name.startswith("actors."):
            raise UsageError(
                f"The actor in {path} has {theirs[name]} activations, and this model's has {ours[name]}. "
                "Use the same actor network."
            )
    return other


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
            categories = {name: list(each) for name, each in then.categories}
            raise UsageError(f"The weights in {path} learned other words. Give the data categories: {categories}.")


def _change_of_units(old: Space, new: Space) -> tuple[Tensor, Tensor] | None:
    """Return the ratio and the shift that restate an action against other bounds, if those differ."""
    then = old.reals
    now = new.reals
    if then is None or now is None or then.size != now.size or np.allclose(then.scaling, now.scaling):
        return None
    old_centre, old_half_width = then.scaling
    new_centre, new_half_width = now.scaling
    ratio = old_half_width / new_half_width
    shift = (old_centre - new_centre) / new_half_width
    return torch.tensor(ratio).float(), torch.tensor(shift).float()


def _keep_critic_inputs(weights: dict[str, Tensor], model: Model, index: int, old: Space) -> None:
    """Let critics value actions in new bounds as before. Where no first layer can undo the change, they are dropped."""
    change = _change_of_units(old, model.spaces.groups[index].action)
    if change is None or not isinstance(model, HasQCritics) or not model.q_critics:
        return
    ratio, shift = change
    for number, critic in enumerate(model.q_critics[index]):
        name, first = next((name, x) for name, x in critic.tower.named_modules() if list(x.parameters(recurse=False)))
        matrix, bias = (f"critics.{index}.{number}.tower.{name}.{part}" for part in ("weight", "bias"))
        plain = isinstance(first, nn.Linear) and name in ("body.0", "head") and critic.memory is None
        if not (plain and matrix in weights and bias in weights):
            weights.pop(matrix, None)
            continue
        on_action = weights[matrix][:, -old.size :] / ratio
        weights[matrix] = torch.cat([weights[matrix][:, : -old.size], on_action], 1)
        weights[bias] = weights[bias] - on_action @ shift


def _keep_value_units(weights: dict[str, Tensor], own: dict[str, Tensor], described: State) -> None:
    """Let critics give the same values where the two models differ in `normalize_rewards` or `center_rewards`."""
    heads = [name for name in weights if re.fullmatch(r"(critics\.\d+\.\d+|state_value)\.tower\.head\.\w+", name)]
    then, now = (_reward_units_in(each) for each in (weights, own))
    if not heads or _kind_of(then) == _kind_of(now):
        return
    if any(len(weights[name]) > 1 for name in heads):  # Those of categorical critics cannot be restated.
        for name in heads:
            del weights[name]
        return
    gamma = spelled_out(described)["init_args"].get("gamma", 1.0)
    unit = 1.0 if then is None else float(then.unit_and_baseline()[0])
    offset = 0.0 if then is None else float(then.restore(torch.zeros(()), gamma)) / unit
    for name in heads:
        weights[name] = (weights[name] + offset * name.endswith("bias")) * (unit if now is None else 1.0)
    if now is not None:
        fixed = RewardUnits(centres=now.first is not None)
        fixed.fix(unit)
        weights |= fixed.state_dict(prefix=UNITS)


def _reward_units_in(weights: Mapping[str, Tensor]) -> RewardUnits | None:
    own = {name.removeprefix(UNITS): values for name, values in weights.items() if name.startswith(UNITS)}
    if not own:
        return None
    units = RewardUnits(centres="first.count" in own)
    units.load_state_dict(own)
    return units


def _kind_of(units: RewardUnits | None) -> tuple[bool, bool]:
    return units is not None, units is not None and units.first is not None


def _check_scaling(path: PathLike, then: str | None, old: Group, actor: Actor) -> None:
    """Name the `observation_scaling` under which the weights get the inputs that they learned on."""
    now = actor.observation_scaling
    new = actor.group
    learned = _scaling_map(then, old)
    plain = _scaling_map("none", old)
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
    ratio = torch.cat([ratio, logits + 1])
    shift = torch.cat([shift, logits])
    for matrix, name in _heads(weights, actor):
        weights[matrix] = weights[matrix] * ratio[:, None]
        weights[name] = weights[name] * ratio + shift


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
