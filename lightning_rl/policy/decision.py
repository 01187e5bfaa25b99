"""The Decision Transformer's network, and how it acts."""

from typing import cast

import torch
from torch import Tensor, nn

from lightning_rl.networks.distributions import Distribution, Joint, Normal, over_actions
from lightning_rl.networks.encoder import Encoder, Scaling, action_codes
from lightning_rl.networks.feedforward import MLP
from lightning_rl.networks.modes import full_precision
from lightning_rl.networks.tower import SharedTower
from lightning_rl.networks.transformer import CausalTransformer
from lightning_rl.policy.actors import Actor, Step
from lightning_rl.spaces import Group

# Each step is three tokens: return-to-go, state, action. The output at a state predicts that step's action.
STATES = slice(1, None, 3)
LAST_STATE = slice(-1, None)


class DecisionActor(Actor):
    """Predicts each action from the returns-to-go, states and earlier actions of the last `length` steps.

    While acting it carries the tokens of those steps, the return-to-go and the step count.

    Args:
        spread_rewards: Whether the return-to-go falls by an estimate of each step's reward, from `reward_weights`.
        center_rewards: Whether a return-to-go counts from `usual_return`.

    Attributes:
        return_scale: Returns-to-go are divided by this.
        usual_return: The return-to-go of a usual episode at its start, and how much it falls at each step.
        last_timestep: Later steps share this one's embedding, the last that was trained.
        delayed: Whether it was trained with all reward on the last step, so that the env's rewards are ignored.
    """

    compile_safe = True
    synced_buffers = ("return_scale", "last_timestep", "delayed", "reward_weights", "usual_return")
    return_scale: Tensor
    last_timestep: Tensor
    delayed: Tensor
    reward_weights: Tensor
    usual_return: Tensor

    def __init__(
        self,
        group: Group,
        transformer: CausalTransformer,
        length: int,
        timesteps: int,
        scaling: Scaling,
        spread_rewards: bool = False,
        center_rewards: bool = False,
    ) -> None:
        super().__init__(group)
        self.length = length
        self.width = transformer.width
        self.encoder = Encoder(group.observation, scaling, group.frame_stack)
        self.embed_state = SharedTower(MLP(()), self.encoder.shape, self.width, gain=1.0)
        cast(nn.Linear, self.embed_state.head).reset_parameters()  # Like the other two embeddings.
        self.embed_return = nn.Linear(1, self.width)
        self.embed_action = nn.Linear(group.action.width, self.width)
        self.embed_timestep = nn.Embedding(timesteps, self.width)
        nn.init.normal_(self.embed_timestep.weight, std=0.02)
        self.transformer = transformer
        self.head = nn.Linear(self.width, group.action.width)
        self.register_buffer("return_scale", torch.ones(()))
        self.register_buffer("last_timestep", torch.tensor(timesteps - 1))
        self.register_buffer("delayed", torch.tensor(False))
        self.register_buffer("usual_return", torch.zeros(2), persistent=center_rewards)
        self.spread_rewards = spread_rewards
        if spread_rewards:
            self.register_buffer("reward_weights", torch.zeros(self.encoder.shape.vector + group.action.width + 1))
        self.memory = {"context": length * 3 * self.width, "return_to_go": 1, "timestep": 1}
        self.settings = {"target_return": 0.0}

    @property
    def observation_scaling(self) -> Scaling:
        return self.encoder.scaling

    def distribution(self, window: Step) -> Distribution:
        """Return the policy at every step of `[batch, time]` windows."""
        time = self._time(window["timestep"])
        returns, states = self._prompt(window["return_to_go"], window["timestep"], window["observation"], time)
        tokens = torch.stack([returns, states, self._action_token(window["action"], time)], 2)
        real = window["mask"].expand(-1, -1, 3)
        # No prediction may see the last action, so its token is left out.
        features = self.transformer(tokens.flatten(1, 2)[:, :-1], real.flatten(1)[:, :-1], STATES)
        return self._policy(features, window.get("action_mask", None))

    def forward(self, step: Step, explore: bool) -> dict[str, Tensor]:
        received = torch.where(self.delayed, 0.0, step["previous_reward"])
        return_to_go = torch.where(step["is_init"], step["target_return"], step["return_to_go"] - received)
        timestep = torch.where(step["is_init"], 0.0, step["timestep"] + 1)
        time = self._time(timestep.long())
        earlier = step["context"].unflatten(1, (-1, self.width))[:, 3:]
        prompt = self._prompt(return_to_go, timestep, step["observation"], time)
        tokens = torch.cat([earlier, torch.stack(prompt, 1)], 1)
        steps_ago = self.length - 1 - torch.arange(tokens.shape[1], device=tokens.device) // 3
        policy = self._policy(
            self.transformer(tokens, steps_ago <= timestep, LAST_STATE)[:, 0], step.get("action_mask")
        )
        action = policy.sample() if explore and self.group.action.reals is None else policy.mode()
        if explore and isinstance(policy, Joint):  # Its continuous elements have no learned deviation.
            action = policy.join(policy.reals.mode(), policy.choices.sample())
        context = torch.cat([tokens.flatten(1), self._action_token(action, time)], 1)
        if self.spread_rewards:
            features = self.reward_features(step["observation"], action)
            return_to_go = return_to_go - (features * self.reward_weights).sum(-1, keepdim=True)
        return {"action": action, "context": context, "return_to_go": return_to_go, "timestep": timestep}

    def reward_features(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return what a step's reward is estimated from: the observation without its images, the action, and 1."""
        codes = action_codes(action, self.group.action)
        return self.encoder(observation).join(codes, torch.ones_like(codes[..., :1])).vector

    def _time(self, timestep: Tensor) -> Tensor:
        return self.embed_timestep(torch.minimum(timestep[..., 0], self.last_timestep))

    def _prompt(
        self, return_to_go: Tensor, timestep: Tensor, observation: Tensor, time: Tensor
    ) -> tuple[Tensor, Tensor]:
        usual = self.usual_return[0] - self.usual_return[1] * timestep
        with full_precision(time.device):  # bf16 cannot tell a return of 3000 from one of 3010.
            returns = self.embed_return((return_to_go - usual) / self.return_scale)
        return returns + time, self.embed_state(self.encoder(observation))[0] + time

    def _action_token(self, action: Tensor, time: Tensor) -> Tensor:
        return self.embed_action(action_codes(action, self.group.action)) + time

    def _policy(self, features: Tensor, action_mask: Tensor | None) -> Distribution:
        with full_precision(features.device):
            outputs = self.head(features.float())
        return over_actions(outputs, self.group.action, action_mask, lambda x: Normal(x.tanh(), x.new_zeros(())))
