import json
import shutil
import signal
from contextlib import suppress
from xml.etree import ElementTree

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
import torch
import yaml

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.federated.callbacks import curve_svg, episodes_csv
from lightning_rl.results.runs import EVENT_FILES, read_scalars
from tests.algorithms.federated.tiny import LAST, SHARED, BeforeMerge, algorithm, client_models, crash, fit, pendulums
from tests.toys import Counting, same_weights, trainer, two_layers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "action", "error"),
    [
        ({"save_interval": 1}, crash, ConnectionError),
        ({"save_interval": 1, "private": ["head"], "fine_tune_frames": 12}, crash, ConnectionError),
        ({"participation": 0.5}, lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
    ],
)
def test_a_stopped_run_goes_on_exactly_from_its_last_merge(tmp_path, arguments, action, error):
    def model():
        return lrl.Federated(algorithm(lrl.TD3, schedule="linear", prioritized=True, noise="ou"), 3, **arguments)

    whole = fit(model(), default_root_dir="whole")
    with pytest.raises(error) as stop:
        fit(model(), default_root_dir="run", callbacks=[BeforeMerge(4, action)])
    assert error is not SystemExit or stop.value.code == 143
    assert torch.load(LAST)["global_step"] == (4 if error is SystemExit else 3)
    resumed = fit(model(), pendulums(seed=None), ckpt_path=LAST, default_root_dir="run")
    for one, other in zip((whole, *client_models(whole)), (resumed, *client_models(resumed)), strict=True):
        assert same_weights(one, other)
    for name in ("returns/client_0.csv", "returns/client_1.csv"):
        assert (tmp_path / "run" / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert len(list(tmp_path.glob("run/checkpoints/*.pt"))) == 2


def with_frozen(*frozen):
    return lrl.Federated(algorithm(actor=two_layers(3, frozen)), 3)


def test_resuming_refuses_to_give_a_clients_optimiser_another_ones_state():
    fit(with_frozen(0), default_root_dir="run", max_steps=2)
    for frozen in ((), (1,)):
        with pytest.raises(lrl.UsageError, match=r"^Which weights are frozen cannot change"):
            fit(with_frozen(*frozen), ckpt_path=LAST)
    with pytest.raises(lrl.UsageError, match=r"^The optimiser \(AdamW\) cannot change"):
        fit(with_frozen(0).use_optimizer(torch.optim.RMSprop), ckpt_path=LAST)
    assert [x.updates for x in client_models(fit(with_frozen(0), ckpt_path=LAST))] == [12, 12]


@pytest.mark.parametrize(("optimizer", "others"), [(None, 22), (torch.optim.RMSprop, 10)])
def test_a_second_fit_keeps_each_weights_own_optimiser_state(optimizer, others):
    """The first fit makes 12 updates with one layer frozen, and the second makes 10 with none."""
    model, fitter = with_frozen(0), trainer()
    fitter.fit(model, pendulums())
    model.server.actors.requires_grad_()
    fitter.fit(model.use_optimizer(optimizer), pendulums(total_frames=60))
    for client in model.clients.values():
        steps = [client.optimizer.state[weights]["step"] for weights in client.model.actors.parameters()]
        assert steps == [10, 10] + [others] * 4


def test_resuming_refuses_other_layouts_and_refills_a_lost_client(tmp_path):
    fit(default_root_dir="run", max_steps=2)
    with pytest.raises(lrl.UsageError, match="2 clients, and cannot be resumed with 1"):
        fit(data=pendulums([8]), ckpt_path=LAST)
    with pytest.raises(lrl.UsageError, match="private cannot change"):
        fit(lrl.Federated(algorithm(), 3, private=["critics"]), ckpt_path=LAST)
    with pytest.raises(lrl.UsageError, match="replay_size cannot change"):
        fit(lrl.Federated(algorithm(replay_size=100), 3), ckpt_path=LAST)
    with pytest.raises(lrl.UsageError, match="critic_memory_lr cannot be turned on"):
        fit(lrl.Federated(algorithm(critic_memory_lr=1e-5), 3), ckpt_path=LAST)
    next(tmp_path.glob("run/checkpoints/*client_1.pt")).unlink()
    with pytest.raises(lrl.UsageError, match="client_1 is not beside"):
        fit(lrl.Federated(algorithm(), None), ckpt_path=LAST)
    with pytest.warns(UserWarning, match="state of client_1 is missing"):
        model = fit(lrl.Federated(algorithm(lr=0.5), 3), pendulums(total_frames=60), ckpt_path=LAST)
    assert [(x.frames, x.updates, x.experience.replay.filled > 60) for x in client_models(model)] == [
        (60, 22, True),
        (60, 14, False),
    ]
    assert model.clients[0].optimizer.param_groups[0]["lr"] == 0.5


def drawn_points(picture):
    words = picture.find(".//{*}g[@id='curve']/{*}path").get("d").split()
    return np.array(words).reshape(-1, 3)[:, 1:].astype(float)


def test_returns_are_logged_and_saved(tmp_path):
    lengths = [{"length": 2}, {"length": 4}]
    data = lrl.FederatedDataModule(Counting, lengths, held_out_env_kwargs=[{"length": 1}, {"length": 5}], **SHARED)
    model = fit(lrl.Federated(algorithm(lrl.DQN), 3), data, default_root_dir="run")
    logged = {name: curve[40] for name, curve in read_scalars(list(tmp_path.glob(f"run/{EVENT_FILES}"))).items()}
    expected = {
        f"{part}/return{x}": v for part in ("train", "eval") for x, v in [("", 3), ("/client_0", 2), ("/client_1", 4)]
    }
    expected |= {f"eval/held_out_return{x}": v for x, v in [("", 3), ("/variant_0", 1), ("/variant_1", 5)]}
    assert logged.items() >= (expected | {"eval/return_std": 1, "eval/length": 3}).items()
    assert "loss/critic" in logged
    table = np.loadtxt("run/returns/client_1.csv", delimiter=",", skiprows=1)
    assert table.tolist() == [[frames, 4, 4] for frames in range(4, 41, 4)]
    assert len(drawn_points(ElementTree.parse("run/returns.svg"))) == 2
    assert trainer().validate(model, data, verbose=False)[0]["eval/held_out_return"] == 3


def test_the_curve_fills_its_axes_under_a_title_that_stays_text():
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        picture = ElementTree.fromstring(curve_svg([(0, -1200), (5000, -600), (10_000, 0)], "<$a_$>", "frames"))
    start, middle, end = drawn_points(picture)
    np.testing.assert_allclose(middle, (start + end) / 2, atol=0.01)
    assert ((end - start) / np.array(picture.get("viewBox").split()[2:], float) * [1, -1] > 0.7).all()
    assert {"\N{MINUS SIGN}1,200", "10,000", "<$a_$>"} <= {text.text for text in picture.findall(".//{*}text")}


def test_the_table_of_episodes_loses_no_digit():
    assert episodes_csv([]) == "frames,return,length\n"
    assert episodes_csv([(0.1 + 0.2, 3), (2.0, 4)]) == "frames,return,length\n3,0.30000000000000004,3\n7,2.0,4\n"


@pytest.mark.parametrize("interval", [3, None])
def test_every_checkpoint_opens_and_holds_no_experience(tmp_path, interval):
    model = fit(lrl.Federated(algorithm(), interval), default_root_dir="run")
    seen, folder = np.float32([0.6, 0.8, -2]), tmp_path / "run" / "checkpoints"
    files = [LAST, folder / "clients" / "client_0.ckpt", folder / "clients" / "client_1.ckpt"]
    actions = [lrl.load_policy(file)(seen).item() for file in files]
    assert actions == [each.policy()(seen).item() for each in (model, *client_models(model))]
    assert actions[0] == actions[1] and (actions[1] == actions[2]) == (interval is not None)
    assert lrl.load_policy(folder / "best.ckpt")(seen).shape == (1,)
    saved = torch.load(LAST)
    run = saved["lightning_rl"]["run"]
    assert saved["optimizer_states"] == [] and run["merge_state"] == {}
    assert run.keys() == {"seed", "counts", "missed", "absent", "merges", "merge_rule", "merge_state"}
    plain = algorithm().build(model.spaces)
    plain.load_weights(LAST)
    assert plain.policy()(seen).item() == actions[0]


def test_a_built_algorithm_is_the_start_and_stays_as_it_is():
    given = algorithm(lr=1e-9).build(pendulums().spaces)
    before = {name: value.clone() for name, value in given.state_dict().items()}
    model = fit(lrl.Federated(given, 3))
    assert same_weights(given, before)
    torch.testing.assert_close(list(model.actors.parameters()), list(given.actors.parameters()))


def test_a_client_that_diverges_is_named():
    def wild():
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: 1e30)

    with pytest.raises(lrl.RunError, match=r"client_1: The loss .* became"):
        fit(data=lrl.FederatedDataModule(["Pendulum-v1", wild], **SHARED))


@pytest.mark.slow
def test_the_command_trains_resumes_and_evaluates(capsys):
    def run(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    small = ["--data.max_episode_steps=5", "--data.eval_episodes=1", "--model.algorithm.prefill_frames=8"]
    small += ["--model.algorithm.updates_per_frame=0.25", "--data.total_frames=20", "--trainer.default_root_dir=old"]
    small += ["--model.merge_rule=FisherAvg", "--model.private=[critics]", "--model.fine_tune_frames=0"]
    first = run("fit", "-c", "federated/pendulum", *small)
    shutil.move("old", "run")
    second = run("fit", "--ckpt_path", LAST, "--data.total_frames=40")
    assert (first["frames"], second["frames"], second["updates"]) == (100, 200, 40)
    server, light, heavy = (
        run("evaluate", f"run/checkpoints/{name}.ckpt", "--episodes=2")["return"]
        for name in ("last", "clients/client_0", "clients/client_4")
    )
    assert server == light != heavy == run("evaluate", LAST, "--episodes=2", "--env_kwargs={g: 13.0}")["return"]


@pytest.mark.parametrize("key", ["env", "held_out_env"])
def test_a_checkpoint_cannot_name_a_client_env_to_import(key, capsys):
    fit(default_root_dir="run", max_steps=1)
    saved = torch.load(LAST)
    saved["lightning_rl"]["config"]["data"]["init_args"][key] = ["Pendulum-v1", "tests.toys:Aim"]
    torch.save(saved, LAST)
    assert main(["fit", "--ckpt_path", LAST]) == 2
    assert f"data.{key} is code outside this library" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "metric"), [("pendulum", "eval/held_out_return"), ("cartpole", "eval/return/client_3")]
)
def test_the_small_recipes_start(recipe, metric, capsys):
    small = ["--data.max_episode_steps=3", "--model.algorithm.prefill_frames=8", "--model.merge_interval=1"]
    assert main(["fit", "-c", f"federated/{recipe}", *small, "--trainer.fast_dev_run=true", "--json"]) == 0
    assert metric in json.loads(capsys.readouterr().out)


def test_a_list_of_envs_on_the_command_line_is_printed_as_it_was_given(capsys):
    flags = ["--data.env=[CartPole-v0,CartPole-v1]", "--data.client_env_kwargs=null", "--print_config"]
    with suppress(SystemExit):
        main(["fit", "-c", "federated/cartpole", *flags])
    printed = capsys.readouterr()
    assert yaml.safe_load(printed.out)["data"]["init_args"]["env"] == ["CartPole-v0", "CartPole-v1"]
    assert not printed.err


@pytest.mark.slow
def test_the_mujoco_recipe_starts(capsys):
    small = ["--data.max_episode_steps=3", "--model.algorithm.prefill_frames=8", "--model.merge_interval=1"]
    small.append("--model.algorithm.compile=false")
    assert main(["fit", "-c", "federated/halfcheetah", *small, "--trainer.fast_dev_run=true", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["updates"] == 5 and "eval/held_out_return/variant_1" in report


def test_masses_are_scaled():
    def model(**kwargs):
        return gym.make("lightning_rl/HalfCheetahMass-v0", **kwargs).unwrapped.model

    usual, torso = gym.make("HalfCheetah-v5").unwrapped.model, model(mass_scale={"torso": 2})
    np.testing.assert_allclose(model(mass_scale=1.5).body_inertia, 1.5 * usual.body_inertia)
    np.testing.assert_allclose(torso.body_mass, usual.body_mass * [1, 2, 1, 1, 1, 1, 1, 1])
    np.testing.assert_allclose(torso.body_subtreemass[0], 14 + usual.body_mass[1])
    with pytest.raises(lrl.UsageError, match="Did you mean 'torso'"):
        model(mass_scale={"torsso": 2})
