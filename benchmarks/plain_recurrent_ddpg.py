"""A second implementation of `ddpg/walker_run_r2d2`, in plain PyTorch. It shares no code with the library.

    python -m benchmarks.plain_recurrent_ddpg --seeds 2 3 4

It trains the first frames of the recipe with several critics. For each it keeps the training episodes' return and the
mean length of dQ/da, which is all that the actor learns from. The actor is feed-forward, so that only the critic has
memory. There are no actor processes, and a window is never padded, since episodes here all have the same length.
"""

import argparse
import copy
import json
import math
from pathlib import Path

import numpy as np
import torch
from dm_control import suite
from torch import Tensor, nn

RESULTS = Path(__file__).parent / "results" / "plain_recurrent_ddpg.json"
OBSERVED, ACTIONS, ENVS, STEPS, WIDTH, UNITS = 24, 6, 16, 500, 128, 64
FRAMES, WHOLE_RUN, PREFILL, BATCH, UPDATES_PER_STEP = 48_000, 250_000, 4000, 64, 4
GAMMA, TAU, NOISE, ACTOR_LR, CRITIC_LR = 0.97, 0.03, 0.3, 1e-3, 2e-3
# A window has one step of burn-in, two that are learned from, and three more for their returns.
WINDOW, LEARNED, AFTER_RETURN = 6, slice(1, 3), slice(4, 6)
# What each critic's memory does, and the rate at which it learns.
CRITICS = {
    "No memory": (None, CRITIC_LR),
    "LSTM": ("remembers", CRITIC_LR),
    "LSTM that is given no past": ("forgets", CRITIC_LR),
    "LSTM at a fiftieth of the rate": ("remembers", CRITIC_LR / 50),
}


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def dense(inputs: int) -> nn.Module:
    return nn.Sequential(linear(inputs, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU())


class Memory(nn.Module):
    """Features of each observation and the action before it. One that forgets sees the observation alone."""

    def __init__(self, forgets: bool) -> None:
        super().__init__()
        self.kept = float(not forgets)
        self.before, self.cell, self.after = (
            dense(OBSERVED + ACTIONS),
            nn.LSTMCell(WIDTH, UNITS),
            linear(UNITS, WIDTH, 1),
        )
        for name, weights in self.cell.named_parameters():
            for gate in weights.detach().split(UNITS):
                nn.init.orthogonal_(gate) if "weight" in name else nn.init.zeros_(gate)

    def forward(self, observations: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for inputs in self.before(torch.cat([observations, self.kept * previous], -1)):
            hidden, cell = self.cell(inputs, (self.kept * state).chunk(2, -1))
            state = torch.cat([hidden, cell], -1)
            outputs.append(hidden)
        return self.after(torch.stack(outputs)), state


class Critic(nn.Module):
    def __init__(self, memory: str | None) -> None:
        super().__init__()
        self.memory = Memory(memory == "forgets") if memory else None
        inputs = OBSERVED + ACTIONS + (WIDTH if memory else 0)
        self.head = nn.Sequential(dense(inputs), dense(WIDTH), linear(WIDTH, 1, 1))

    def read(self, observations: Tensor, previous: Tensor, state: Tensor) -> Tensor:
        """Return all that is known before the action joins, at each step of a window after its burn-in."""
        if self.memory is None:
            return observations[1:]
        with torch.no_grad():
            _, state = self.memory(observations[:1], previous[:1], state)
        return torch.cat([observations[1:], self.memory(observations[1:], previous[1:], state)[0]], -1)

    def forward(self, known: Tensor, actions: Tensor) -> Tensor:
        return self.head(torch.cat([known, actions], -1))[..., 0]


class Learner:
    """The networks and the replay, whose rows are episodes. `previous[:, t + 1]` is the action at step t."""

    def __init__(self, memory: str | None, memory_lr: float, seed: int) -> None:
        torch.manual_seed(seed)
        self.rng = np.random.default_rng(seed)
        self.actor, self.critic = (
            nn.Sequential(dense(OBSERVED), dense(WIDTH), linear(WIDTH, ACTIONS, 0.01)),
            Critic(memory),
        )
        self.networks = nn.ModuleList([self.actor, self.critic])
        self.targets = copy.deepcopy(self.networks).requires_grad_(False)
        self.rates = {self.actor: ACTOR_LR, self.critic.head: CRITIC_LR} | (
            {self.critic.memory: memory_lr} if memory else {}
        )
        self.optimizer = torch.optim.Adam([{"params": part.parameters()} for part in self.rates], fused=True)
        rows = (FRAMES // STEPS, STEPS + 1)
        self.observations, self.previous, self.states = (torch.zeros(*rows, n) for n in (OBSERVED, ACTIONS, 2 * UNITS))
        self.rewards, self.priorities, self.highest = torch.zeros(rows), np.zeros(rows), 1.0
        self.frames, self.sums = 0, torch.zeros(2, OBSERVED, dtype=torch.float64)

    def scale(self, observations: Tensor) -> Tensor:
        mean, square = self.sums / self.frames
        return ((observations - mean) / ((square - mean**2).clamp_min(0) + 1e-8).sqrt()).float().clamp(-10, 10)

    @torch.no_grad()
    def act(self, rows: slice, step: int) -> Tensor:
        seen = self.observations[rows, step]
        self.frames += ENVS
        self.sums += torch.stack([seen.sum(0), seen.square().sum(0)])
        seen = self.scale(seen)
        if self.critic.memory is not None:
            before = self.previous[rows, step][None]
            self.states[rows, step + 1] = self.critic.memory(seen[None], before, self.states[rows, step])[1]
        if self.frames <= PREFILL:
            return 2 * torch.rand(ENVS, ACTIONS) - 1
        return (self.actor(seen).tanh() + NOISE * torch.randn(ENVS, ACTIONS)).clamp(-1, 1)

    def update(self) -> float:
        """Make one update, and return the mean length of dQ/da at the actor's actions."""
        progress, shares = self.frames / WHOLE_RUN, np.cumsum(self.priorities)
        starts = np.searchsorted(shares, self.rng.random(BATCH) * shares[-1])
        weights = torch.tensor(self.priorities.flat[starts] ** -(0.6 + 0.4 * progress)).float()
        window = torch.tensor(starts) + torch.arange(WINDOW)[:, None]
        seen, previous, rewards = (x.flatten(0, 1)[window] for x in (self.observations, self.previous, self.rewards))
        seen, state = self.scale(seen), self.states.flatten(0, 1)[window[0]]

        target_actor, target_critic = self.targets
        later = target_critic(target_critic.read(seen, previous, state)[-2:], target_actor(seen[AFTER_RETURN]).tanh())
        target = rewards[1:3] + GAMMA * rewards[2:4] + GAMMA**2 * rewards[3:5] + GAMMA**3 * later
        known = self.critic.read(seen[:3], previous[:3], state)
        errors = self.critic(known, previous[2:4]) - target
        self.optimizer.zero_grad()
        (weights / weights.max() * errors.square()).mean().backward()

        outputs = self.actor(seen[LEARNED])
        actions = outputs.tanh()
        (slope,) = torch.autograd.grad(self.critic(known.detach(), actions).sum(), actions)
        (1e-3 * outputs.square().mean() - (slope * actions).sum(-1).mean()).backward()

        for group, rate in zip(self.optimizer.param_groups, self.rates.values(), strict=True):
            group["lr"] = rate * (1 - progress)
        self.optimizer.step()
        for trailing, own in zip(self.targets.parameters(), self.networks.parameters(), strict=True):
            trailing.lerp_(own.detach(), TAU)
        sizes = errors.detach().abs()
        self.priorities.flat[starts] = (0.9 * sizes.amax(0) + 0.1 * sizes.mean(0) + 1e-6).numpy() ** 0.4
        self.highest = max(self.highest, self.priorities.flat[starts].max())
        return slope.norm(dim=-1).mean().item()


def observe(outcomes: list) -> Tensor:
    return torch.tensor(np.array([np.hstack(list(outcome.observation.values())) for outcome in outcomes]))


def train(memory: str | None, memory_lr: float, seed: int) -> dict[str, list[float]]:
    """Return the mean return and the mean length of dQ/da in each round of episodes."""
    learner, result = Learner(memory, memory_lr, seed), {"return": [], "slope": []}
    envs = [suite.load("walker", "run", task_kwargs={"random": 100 * seed + number}) for number in range(ENVS)]
    for first in range(0, FRAMES // STEPS, ENVS):
        rows, slopes = slice(first, first + ENVS), []
        learner.observations[rows, 0] = observe([env.reset() for env in envs])
        for step in range(STEPS):
            learner.previous[rows, step + 1] = actions = learner.act(rows, step)
            pairs = [(env.step(action), env.step(action)) for env, action in zip(envs, actions.numpy(), strict=True)]
            learner.rewards[rows, step] = torch.tensor([one.reward + other.reward for one, other in pairs])
            learner.observations[rows, step + 1] = observe([last for _, last in pairs])
            if (complete := step + 2 - WINDOW) >= 0:
                learner.priorities[rows, complete] = learner.highest
            if learner.frames > PREFILL:
                slopes += [learner.update() for _ in range(UPDATES_PER_STEP)]
        result["return"].append(round(learner.rewards[rows].sum(1).mean().item(), 1))
        result["slope"].append(round(float(np.mean(slopes)), 3))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    for seed in parser.parse_args().seeds:
        for name, (memory, memory_lr) in CRITICS.items():
            result = train(memory, memory_lr, seed)
            saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            saved.setdefault(name, {})[str(seed)] = result
            RESULTS.write_text(json.dumps(saved, indent=1) + "\n")
            print(name, seed, result, flush=True)


if __name__ == "__main__":
    main()
