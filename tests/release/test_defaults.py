"""What a release stored keeps the defaults of its time, whatever they are today."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import lightning_rl as lrl
from lightning_rl.arguments import argument_defaults, rebuild, to_plain
from lightning_rl.checkpoints.migrations import WRITTEN_IN_SWEEPS, earlier_defaults, with_earlier_defaults
from lightning_rl.cli import main
from tests import runs, toys
from tests.later_release import change_defaults, library_classes
from tests.release import surface
from tests.release.stored_runs import AIM, RUNS, behaviour, counts, folder
from tests.release.test_stored_runs import EXPECTED, assert_close, draws_as_released  # noqa: F401

RELEASED = json.loads(surface.SNAPSHOT.read_text())["names"]
ALGORITHMS = sorted({cls.__name__ for cls in library_classes() if f"lightning_rl.{cls.__name__}" in RELEASED})
RELU, TANH = lrl.MLP([128, 128]), lrl.MLP([64, 64], "tanh")
NETWORKS = {
    **{name: {"actor": RELU, "critic": RELU} for name in ("DDPG", "MADDPG", "TD3", "TD3BC", "SAC", "IQL")},
    **{name: {"actor": TANH, "critic": TANH} for name in ("PPO", "MAPPO", "REINFORCE")},
    **{name: {"critic": RELU} for name in ("DQN", "VDN")},
    "QMIX": {"critic": RELU, "hypernetwork": lrl.MLP([64])},
    "XQC": {"actor": lrl.MLP([128, 128], batch_norm=True), "critic": lrl.MLP([256, 256], batch_norm=True)},
    "BC": {"actor": lrl.MLP([256, 256])},
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_default_that_has_changed_since_the_release_is_in_the_table(name):
    cls, released = getattr(lrl, name), RELEASED[f"lightning_rl.{name}"]
    then = released["positional"] | released.get("inherited", {})
    present = to_plain(argument_defaults(cls))
    stored = present | earlier_defaults(cls)
    compared = then.keys() & present.keys() - {"compile", "algorithm"}  # A stored run says whether it compiled.
    assert {key: stored[key] for key in compared} == {key: then[key] for key in compared}
    defaulted = present.keys() - {"algorithm"}
    if name in WRITTEN_IN_SWEEPS:
        assert WRITTEN_IN_SWEEPS[name].split() == [key for key in released["positional"] if key in defaulted]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_of_none_is_the_one_of_its_time_and_is_recorded_today(name, monkeypatch):
    cls, networks = getattr(lrl, name), to_plain(NETWORKS[name])
    given = {"baseline": True} if name == "REINFORCE" else {}
    assert None not in [cls(**given).arguments[key] for key in networks]
    change_defaults(monkeypatch)
    model = rebuild(cls, with_earlier_defaults({"init_args": dict.fromkeys(networks)}, cls), given)
    assert {key: to_plain(model.arguments[key]) for key in networks} == networks


@pytest.mark.parametrize(("critic", "items"), [(lrl.MLP([4]), 128), (lrl.GRU(4), 32)])
def test_a_stored_run_with_no_batch_size_keeps_its_batches(critic, items):
    """If this fails, what a `batch_size` of None stands for has changed. Work that out through `or_default`."""
    model = rebuild(
        lrl.DQN, with_earlier_defaults({"init_args": {}}, lrl.DQN), {"critic": critic, "prefill_frames": 16}
    )
    watch = runs.Watch(lambda trainer, model, batch: len(batch))
    runs.fit(model, runs.data(toys.Match), callbacks=[watch], max_steps=1)
    assert watch.seen == [items]


@pytest.mark.slow
@pytest.mark.usefixtures("draws_as_released")
@pytest.mark.parametrize(
    ("release", "name"),
    [(1, "SAC"), (1, "MAPPO"), (1, "Federated"), (2, "QMIX"), (2, "XQC"), (2, "TD3BC"), (2, "Federated-private")],
)
def test_a_bare_algorithm_resumes_a_stored_run_under_other_defaults(release, name, monkeypatch):
    change_defaults(monkeypatch)
    run, expected = RUNS[name], EXPECTED[release][name]
    shutil.copytree(folder(release) / name, "run")
    assert_close({"last": behaviour(lrl.load_model("run").policy(), run)}, {"last": expected["stopped"]["last"]}, 1e-5)
    model = run.model()
    model = lrl.Federated(type(model.arguments["algorithm"])()) if "Federated" in name else type(model)()
    trainer = runs.fit(model, run.data(run.env), runs.LAST, root="run", **run.limits)
    assert counts(model) | {"global_step": trainer.global_step} == expected["final counts"]
    assert_close({"last": behaviour(model.policy(), run)}, {"last": expected["final"]["last"]}, 1e-4)


def as_released(file, init_args):
    """Leave in a checkpoint only the arguments that a release saved."""
    checkpoint = torch.load(file)
    section = checkpoint["lightning_rl"]
    section["model"] = section["config"]["model"] = {
        "class_path": section["model"]["class_path"],
        "init_args": init_args,
    }
    torch.save(checkpoint, file)
    return section["config"]


SMALL = {"rollout_steps": 4, "batch_size": 4, "prefill_frames": 16, "updates_per_frame": 0.25, "replay_size": 99}


class Passing(lrl.SAC):
    def __init__(self, bonus=1.0, **kwargs):
        super().__init__(**SMALL | kwargs)


class Closed(lrl.SAC):
    def __init__(self, bonus=1.0):
        super().__init__(gamma=0.8, **SMALL)


class Patient(lrl.SAC):
    def __init__(self, gamma=0.7, critic=None, **kwargs):
        super().__init__(gamma=gamma, critic=critic or lrl.MLP([3]), **SMALL | kwargs)


class MorePatient(Patient):
    def __init__(self, bonus=1.0, **kwargs):
        super().__init__(**kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Passing, Closed, MorePatient])
def test_a_subclass_gets_the_librarys_earlier_defaults_and_keeps_its_own(cls, monkeypatch):
    def released():
        return rebuild(cls, with_earlier_defaults({"init_args": {}}, cls), {})

    runs.fit(whole := released(), runs.data(AIM, env_kwargs={}))
    runs.fit(released(), runs.data(AIM, env_kwargs={}), root="run", max_epochs=1)
    as_released(runs.LAST, {"bonus": 1.0})
    change_defaults(monkeypatch)
    loaded = lrl.load_model(runs.LAST)
    assert (loaded.gamma, loaded.tau) == ({Passing: 0.99, Closed: 0.8, MorePatient: 0.7}[cls], 0.01)
    runs.fit(model := cls(), runs.data(AIM, env_kwargs={}), runs.LAST, root="run")
    assert toys.same_weights(model, whole) and toys.same_weights(lrl.load_model(runs.LAST), whole)


@pytest.mark.slow
def test_the_command_resumes_with_a_released_config_under_other_defaults(monkeypatch, capsys):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what the command sets is undone.
    written = SMALL | {"actor": None, "critic": None}

    def released():
        return rebuild(lrl.SAC, with_earlier_defaults({"init_args": written}, lrl.SAC), {})

    def pendulum(frames):
        return runs.data("Pendulum-v1", env_kwargs={}, max_episode_steps=7, total_frames=frames)

    runs.fit(whole := released(), pendulum(48))
    runs.fit(released(), pendulum(24), root="run")
    Path("released.yaml").write_text(yaml.safe_dump(as_released(runs.LAST, written)))
    change_defaults(monkeypatch)
    resume = ["fit", "--config", "released.yaml", "--ckpt_path", "run", "--trainer.accelerator", "cpu"]
    with pytest.raises(SystemExit):
        main([*resume, "--print_config"])
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["gamma"] == 0.99
    assert main([*resume, "--data.total_frames", "48"]) == 0
    assert toys.same_weights(lrl.load_model(runs.LAST), whole)
    saved = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_args"]
    assert (saved["tau"], saved["critic"]) == (0.01, to_plain(RELU))
