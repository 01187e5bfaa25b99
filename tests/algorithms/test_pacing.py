from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl.replay.experience import Pace
from tests import runs


def test_frames_after_the_prefill_earn_updates_that_the_ranks_share():
    pace = Pace(updates_per_frame=0.25, prefill=100, ranks=2, total=None)
    assert [pace.earned(frames) for frames in (0, 100, 107, 108, 180)] == [0, 0, 0, 1, 10]


@given(st.floats(0.01, 4), st.integers(0, 50), st.integers(1, 4), st.integers(1, 20), st.integers(1, 30))
def test_the_plan_is_the_sum_of_the_rollouts_and_the_last_has_an_update(rate, prefill, ranks, size, rollouts):
    pace = Pace(rate, prefill, ranks, total=size * rollouts)
    made = [pace.between(size * done, size * (done + 1), last=done + 1 == rollouts) for done in range(rollouts)]
    assert made[-1] >= 1
    assert [pace.planned(size, count) for count in range(1, rollouts + 1)] == [
        sum(made[:count]) for count in range(1, rollouts + 1)
    ]


def test_a_callback_may_change_the_pace():
    faster = LambdaCallback(on_train_epoch_end=lambda _, model: setattr(model, "updates_per_frame", 1.0))
    assert runs.fit(runs.replaying(), callbacks=[faster]).global_step == 4 + 48  # An epoch has 24 frames.
