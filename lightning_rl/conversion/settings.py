"""A saved model's hyperparameters, under our names and in our units."""

import math
from typing import Any

import numpy as np

from lightning_rl.conversion.files import SavedModel, class_name

Arguments = dict[str, Any]

# What Stable-Baselines3 gives a model that sets nothing.
USUAL_RATES = {"PPO": 3e-4, "A2C": 7e-4, "SAC": 3e-4, "TD3": 1e-3, "DDPG": 1e-3, "DQN": 1e-4}
# Its PPO stops a rollout's updates at this many times its `target_kl`.
KL_MARGIN = 1.5
# Critics that are already trained need less time than those of a policy that was learned from a log.
HANDOVER_UPDATES = 1000


class Settings:
    """Translates the hyperparameters of one model. One that the file lacks keeps our default.

    Attributes:
        notes: What has no counterpart here, in sentences for the user.
    """

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved
        self.data = saved.data
        self.notes: list[str] = []

    @property
    def num_envs(self) -> int:
        """The envs that it was trained in at once."""
        return int(self.saved.value("n_envs") or 1)

    def counts(self) -> tuple[int, int]:
        """Return the frames and the gradient steps so far. PPO there counts passes over a rollout."""
        updates = int(self.saved.value("_n_updates") or 0)
        if self.saved.algorithm == "PPO" and {"n_steps", "batch_size"} <= self.data.keys():
            updates *= math.ceil(self.saved.value("n_steps") * self.num_envs / self.saved.value("batch_size"))
        return int(self.saved.value("num_timesteps") or 0), updates

    def arguments(self) -> Arguments:
        """Return all of our algorithm's arguments that do not describe its networks or their scales."""
        own = {"PPO": self._ppo, "A2C": self._a2c, "SAC": self._sac, "TD3": self._td3, "DDPG": self._ddpg}
        chosen = self.saved.policy_kwargs
        if "optimizer_class" in chosen or chosen.get("optimizer_kwargs"):
            name = class_name(chosen["optimizer_class"]).rpartition(".")[2] if "optimizer_class" in chosen else "Adam"
            self.notes.append(f"Its optimiser, {name} with its arguments, is not carried over. Training uses AdamW.")
        return self._rate() | self._renamed(gamma="gamma") | own.get(self.saved.algorithm, self._dqn)()

    def _renamed(self, **names: str) -> Arguments:
        """Return the settings that differ only in name. Each of ours is given theirs."""
        values = {ours: self.saved.value(theirs) for ours, theirs in names.items()}
        return {name: x.item() if isinstance(x, np.generic) else x for name, x in values.items() if x is not None}

    def _rate(self) -> Arguments:
        """A schedule is never called. It is known by the number in it that gives the optimiser's last rate."""
        numbers = self.saved.numbers_in("learning_rate")
        last = self.saved.last_rate
        if isinstance(self.saved.value("learning_rate"), int | float | np.number):
            return {"lr": numbers.pop(), "schedule": "constant"}
        if last in numbers:
            return {"lr": last, "schedule": "constant"}
        remaining = self.saved.value("_current_progress_remaining")
        if last is not None and remaining is not None:
            peaks = [number for number in numbers if number < 1 and math.isclose(number * remaining, last)]
            if len(peaks) == 1:
                return {"lr": peaks[0], "schedule": "linear"}
        rate = last if last is not None and last > 0 else USUAL_RATES[self.saved.algorithm]
        self.notes.append(f"Its learning_rate is a function, which was not run. Training goes on with lr={rate:g}.")
        return {"lr": rate, "schedule": "constant"}

    def _first_value(self, ours: str, theirs: str) -> Arguments:
        """Return a setting that is kept as a function, if there is only one number in that."""
        if self.data.get(theirs) is None:
            return {}
        numbers = self.saved.numbers_in(theirs)
        if len(numbers) > 1:
            numbers.discard(1.0)  # It stands for the whole run.
        if len(numbers) == 1:
            return {ours: numbers.pop()}
        self.notes.append(f"Its {theirs} is a function, which was not run. Training goes on with the default {ours}.")
        return {}

    def _clipping(self) -> Arguments:
        clipping = self._renamed(max_grad_norm="max_grad_norm")
        return {name: norm if math.isfinite(norm) else None for name, norm in clipping.items()}

    # PPO and A2C.

    def _on_policy(self) -> Arguments:
        renamed = self._renamed(
            rollout_steps="n_steps",
            gae_lambda="gae_lambda",
            entropy_weight="ent_coef",
            critic_weight="vf_coef",
            normalize_advantages="normalize_advantage",
        )
        return renamed | self._clipping() | {"correlated_share": 0.0}

    def _ppo(self) -> Arguments:
        arguments = self._on_policy() | self._renamed(batch_size="batch_size", update_epochs="n_epochs")
        if {"batch_size", "rollout_steps"} <= arguments.keys():
            arguments["batch_size"] = min(arguments["batch_size"], arguments["rollout_steps"] * self.num_envs)
        if limit := self.saved.value("target_kl"):
            arguments["target_kl"] = KL_MARGIN * float(limit)
        arguments |= self._first_value("clip_range", "clip_range")
        return arguments | self._first_value("value_clip_range", "clip_range_vf")

    def _a2c(self) -> Arguments:
        """With one update on each whole rollout the ratio is 1, and PPO's gradient is A2C's."""
        arguments: Arguments = {"rollout_steps": 5, "normalize_advantages": False} | self._on_policy()
        return arguments | {"update_epochs": 1, "batch_size": arguments["rollout_steps"] * self.num_envs}

    # The replay algorithms.

    def _replay(self) -> Arguments:
        renamed = self._renamed(replay_size="buffer_size", batch_size="batch_size", tau="tau", n_steps="n_steps")
        frames, updates = self._round()
        arguments: Arguments = {"n_steps": 1, "epsilon_hold": 1, "prefill_share": 0.0} | renamed
        arguments |= {"updates_per_frame": updates / frames, "handover_updates": HANDOVER_UPDATES}
        if "her_replay_buffer" in str(self.saved.attributes("replay_buffer_class").get("__module__")):
            options = self.data.get("replay_buffer_kwargs") or {}
            arguments["hindsight_goals"] = options.get("n_sampled_goal", 4)
            if "future" not in str(options.get("goal_selection_strategy", "future")).lower():
                self.notes.append("Its goal_selection_strategy is not carried over. Hindsight here takes future goals.")
        return arguments

    def _round(self) -> tuple[float, float]:
        """Return the frames between two rounds of updates, and the updates in a round."""
        frequency = self.saved.value("train_freq")
        count, unit = frequency if isinstance(frequency, list) and len(frequency) == 2 else (frequency, "step")
        if (episodes := self.data.get("n_episodes_rollout", -1)) > 0:  # This was the way before release 1.0.
            count, unit = episodes, "episode"
        if not (isinstance(count, int) and count > 0):
            count = 4 if self.saved.algorithm == "DQN" else 1
        frames: float = count * self.num_envs
        if "episode" in str(unit).lower():
            frames = count * max(1, self.counts()[0] / max(1, self.saved.value("_episode_num") or 0))
        updates = self.saved.value("gradient_steps") or 1
        return frames, frames if updates < 0 else float(updates)

    def _sac(self) -> Arguments:
        arguments = self._replay()
        if "tau" in arguments:
            arguments["tau"] = _share_per_update(arguments["tau"], self.saved.value("target_update_interval") or 1)
        variables = self.saved.variables
        if "log_ent_coef" not in variables:
            fixed = float(variables["ent_coef_tensor"] if "ent_coef_tensor" in variables else self.data["ent_coef"])
            return arguments | {"temperature": max(fixed, 1e-12), "learn_temperature": False}  # Ours is a logarithm.
        arguments["temperature"] = variables["log_ent_coef"].exp().item()
        if isinstance(entropy := self.saved.value("target_entropy"), int | float | np.number):
            arguments["target_entropy"] = float(entropy)
        return arguments

    def _ddpg(self) -> Arguments:
        return self._replay() | {"noise": "gaussian", "output_penalty": None} | self._noise()

    def _td3(self) -> Arguments:
        renamed = self._renamed(
            actor_interval="policy_delay", target_noise_std="target_policy_noise", target_noise_clip="target_noise_clip"
        )
        return self._ddpg() | renamed

    def _noise(self) -> Arguments:
        """Both libraries add the noise in half-widths of the bounds."""
        if self.data.get("action_noise") is None:
            return {"noise_std": 0.0}
        noise = self.saved.attributes("action_noise")
        if isinstance(noise.get("_base_noise"), dict):  # It is copied for each env.
            noise = noise["_base_noise"]
        if not isinstance(noise.get("_sigma"), float | list | np.ndarray | np.number):
            self.notes.append("Its action_noise has no counterpart here. Training explores by Gaussian noise.")
            return {}
        sigma = float(np.mean(noise["_sigma"]))
        if "_theta" not in noise:
            return {"noise_std": sigma}
        theta = min(1.0, float(noise["_theta"] * noise["_dt"]))
        settled = sigma * math.sqrt(noise["_dt"] / (1 - (1 - theta) ** 2))
        return {"noise": "ou", "noise_std": settled, "ou_theta": theta}

    def _dqn(self) -> Arguments:
        arguments = self._replay() | self._clipping() | {"double": False}
        arguments |= self._renamed(epsilon_start="exploration_final_eps", epsilon_end="exploration_final_eps")
        # Its target moves once in so many frames, and thus never within a round of updates.
        frames, updates = self._round()
        interval = self.saved.value("target_update_interval") or 10_000
        tau = arguments.pop("tau", 1.0)
        if tau < 1:
            return arguments | {"tau": _share_per_update(tau, interval * updates / frames)}
        return arguments | {"target_interval": max(1, round(max(interval, frames) * updates / frames))}


def _share_per_update(tau: float, updates: float) -> float:
    """Return the share by which a target moves at each update, if it is to move by `tau` over so many."""
    return tau if updates == 1 else 1 - (1 - tau) ** (1 / updates)
