"""A compiled update runs AdamW's fused kernel, which needs the step counts on the weights' device."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from lightning_rl.compile import inductor
from tests import runs
from tests.processes import result_in_child
from tests.second_device import emulator


class Watch(runs.Watch):
    compile_safe = True


def devices_of_the_steps():
    emulator.install()
    first, resumed = (runs.ppo(compile=x).use_optimizer(partial(torch.optim.AdamW)) for x in (False, True))
    runs.fit(first, root="run", accelerator=emulator.NAME, max_epochs=1)
    watch = Watch(lambda trainer, *_: {x["step"].device.type for x in trainer.optimizers[0].state.values()})
    with patch.object(inductor, "for_device", lambda graph, state: lambda inputs: graph(*inputs)):
        runs.fit(resumed, ckpt_path=runs.LAST, accelerator=emulator.NAME, max_epochs=2, callbacks=[watch])
    return watch.seen[-1]


@pytest.mark.slow
def test_the_steps_of_an_unfused_adamw_move_when_a_resumed_run_is_compiled():
    assert result_in_child(devices_of_the_steps) == {emulator.NAME}
