"""The checks of a second device, each in a process of its own with an emulated one."""

from functools import partial

import pytest
import torch
from torchrl.collectors import Collector

import lightning_rl as lrl
from tests import runs
from tests.cases import ALGORITHMS, CASES
from tests.second_device import checks
from tests.second_device.running import emulated
from tests.tensor_toys import TensorCounting

pytestmark = pytest.mark.slow

MIXED = ["16-mixed", "bf16-mixed"]
# Every algorithm runs in 32 bits and in one mixed precision, and with memory in the other.
RUNS = [(name, precision) for n, name in enumerate(ALGORITHMS) for precision in ("32-true", MIXED[n % 2])]
RUNS += [(f"{name}-recurrent", MIXED[1 - n % 2]) for n, name in enumerate(ALGORITHMS) if f"{name}-recurrent" in CASES]


@pytest.mark.parametrize(("name", "precision"), RUNS)
def test_a_run_trains_stops_resumes_and_loads_on_either_device(name, precision):
    exact = precision == "32-true" or name == "PPO"  # It takes a second run on the device, which is slow.
    emulated(checks.a_run_trains_stops_resumes_and_loads_on_either_device, name, precision, exact)


@pytest.mark.parametrize(("name", "precision"), [*zip(checks.ON_DEVICE, [*MIXED, "32-true"] * 2, strict=False)])
def test_an_env_on_the_device_trains_and_is_evaluated(name, precision):
    emulated(checks.an_env_on_the_device_trains_and_is_evaluated, name, precision)


def test_a_diverging_loss_is_blamed_and_not_the_env():
    emulated(checks.a_diverging_loss_is_blamed_and_not_the_env)


@pytest.mark.parametrize("algorithm", [lrl.PPO, lrl.SAC])
def test_a_shared_encoder_and_plain_modules_train_and_answer_questions(algorithm):
    emulated(checks.a_shared_encoder_and_plain_modules_train_and_answer_questions, algorithm)


def train_with_rollouts_stored_on_the_host(device):
    stored = partial(Collector, storing_device="cpu", no_cuda_sync=True)
    data = runs.data(TensorCounting, env_kwargs={}, total_frames=16, collector=stored)
    return runs.fit(runs.ppo(), data, accelerator=device).global_step


def test_a_collector_may_store_its_batches_on_the_host():
    assert emulated(train_with_rollouts_stored_on_the_host) == 8


def train_with_a_tensor_left_on_the_cpu(device):
    model = runs.ppo()
    model.loss = lambda batch, sound=model.loss: sound(batch) + (batch["action"] * torch.ones(2)).mean()
    return runs.fit(model, accelerator=device).global_step


def test_a_planted_bug_that_the_cpu_hides_is_caught():
    assert train_with_a_tensor_left_on_the_cpu("cpu") > 0
    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        emulated(train_with_a_tensor_left_on_the_cpu)
