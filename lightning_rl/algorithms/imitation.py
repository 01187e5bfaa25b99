"""The loss of a policy that is to give certain actions, such as a log's or a teacher's."""

from collections.abc import Callable, Mapping

from torch import Tensor

from lightning_rl.functional.losses import masked_mean
from lightning_rl.networks.distributions import Distribution, Joint, Normal


def imitation_loss(
    policy: Distribution, action: Tensor, mask: Tensor | None, record: Callable[[Mapping[str, Tensor]], None]
) -> Tensor:
    """Return the squared error of continuous parts plus the cross-entropy of choices, over the real steps."""
    if isinstance(policy, Joint):
        reals, choices = policy.split(action)
        return _squared_error(policy.reals, reals, mask) + _cross_entropy(policy.choices, choices, mask, record)
    if action.is_floating_point():
        return _squared_error(policy, action, mask)
    return _cross_entropy(policy, action, mask, record)


def deviation_fit(policy: Distribution, action: Tensor, mask: Tensor | None) -> Tensor | float:
    """Return 0, with a gradient that fits a Normal's deviation to the errors of its mean, for sampling."""
    reals = policy.reals if isinstance(policy, Joint) else policy
    if not isinstance(reals, Normal):
        return 0.0
    wanted = action[..., : reals.mean.shape[-1]]
    surprise = -masked_mean(Normal(reals.mean.detach(), reals.log_std).log_prob(wanted), mask)
    return surprise - surprise.detach()


def _squared_error(policy: Distribution, action: Tensor, mask: Tensor | None) -> Tensor:
    return masked_mean((policy.mode() - action).square().mean(-1, keepdim=True), mask)


def _cross_entropy(
    policy: Distribution, action: Tensor, mask: Tensor | None, record: Callable[[Mapping[str, Tensor]], None]
) -> Tensor:
    hits = (policy.mode() == action).all(-1, keepdim=True)
    record({"train/accuracy": masked_mean(hits.float(), mask)})
    return masked_mean(-policy.log_prob(action), mask)
