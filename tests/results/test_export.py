import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box

import lightning_rl as lrl
from lightning_rl.cli import main
from tests.toys import Aim, Lamp, Match, OneLegal, Team, first_batch, score

pytestmark = pytest.mark.slow

STEPS = 5
# Feeds recorded inputs through each file, passing the state along, in a process that never imports this package.
RUNNER = """
import json, sys
import numpy as np

def open_graph(path):
    if path.endswith(".onnx"):
        import onnxruntime
        session = onnxruntime.InferenceSession(path)
        interface = json.loads(session.get_modelmeta().custom_metadata_map["lightning_rl"])
        return interface, lambda inputs: session.run(None, inputs)
    import torch
    extra = {"lightning_rl": ""}
    module = torch.export.load(path, extra_files=extra).module()
    interface = json.loads(extra["lightning_rl"])
    return interface, lambda inputs: [x.numpy() for x in module(*map(torch.tensor, inputs.values()))]

actions = {}
for path, steps in json.load(open("inputs.json")).items():
    interface, call = open_graph(path)
    inputs = {name: np.zeros(x["shape"], x["dtype"]) for name, x in interface["inputs"].items()}
    for number, step in enumerate(steps):
        for name, values in inputs.items():
            if not name.endswith("state"):
                values[...] = number in (0, 3) if name.endswith("is_init") else step[name]
        outputs = dict(zip(interface["outputs"], call(inputs)))
        inputs |= {name.replace("next_", ""): value for name, value in outputs.items() if name.endswith("next_state")}
        actions.setdefault(path, []).append(next(iter(outputs.values()))[0].tolist())
assert "lightning_rl" not in sys.modules
print(json.dumps(actions))
"""


class Dimmer(Lamp):
    action_space = Box(-1, 1, (2,))


def scrambled(model, env, **data):
    if isinstance(model, lrl.DecisionTransformer):
        log = [{"observations": np.random.rand(9, 2), "actions": 100 * np.random.rand(9, 2), "rewards": np.ones(9)}] * 2
        logged = lrl.TrajectoryDataModule(log, validation_fraction=0)
        next(logged.batches(model.build(logged.spaces), max_steps=1))
    else:
        first_batch(model, env, **data)  # Fills the running statistics.
    for weights in model.actors.parameters():
        weights.data.normal_(std=0.4)
    return model, env()


def record(model, env):
    """Return named inputs for two short episodes, and the policy's actions."""
    policy, inputs, actions = model.policy(), [], []
    settings = {"target_return": 4.0} if isinstance(model, lrl.DecisionTransformer) else {}
    for step in range(STEPS):
        if step in (0, 3):
            policy.reset(**settings)
        seen, info = env.reset(seed=step)
        action = policy(
            seen, **({} if model.spaces.multi_agent else {"reward": 0.5, "action_mask": info.get("action_mask")})
        )
        if model.spaces.multi_agent:
            named, action = {"robot_observation": list(seen.values())}, list(action.values())
        else:
            named = (
                {f"observation_{key}": value for key, value in seen.items()}
                if isinstance(seen, dict)
                else {"observation": seen}
            )
        inputs.append(
            {name: np.asarray(value).tolist() for name, value in (named | info | settings).items()}
            | {"previous_reward": 0.5}
        )
        actions.append(action)
    return inputs, actions


def test_exported_graphs_give_the_policys_actions_without_this_package(tmp_path):
    cases = {
        "ppo.onnx": scrambled(lrl.PPO(lrl.MLP([8], "tanh"), distribution="beta"), partial(Aim, offset=30)),
        "stacked.onnx": scrambled(lrl.SAC(lrl.CNN([[2, 3, 2]], [8], "tanh")), Dimmer, frame_stack=3),
        "masked.onnx": scrambled(lrl.DQN(), partial(OneLegal, n=5)),
        "lstm.onnx": scrambled(lrl.DDPG(lrl.LSTM(4, 2), noise="ou"), Aim),
        "team.onnx": scrambled(lrl.MAPPO(lrl.GRU(4), share_parameters=False, agent_ids=True), Team),
        "transformer.onnx": scrambled(lrl.DecisionTransformer(2, hidden_size=8, num_layers=1), Aim),
        "gru.pt2": scrambled(lrl.PPO(lrl.GRU(8)), Match),
    }
    recorded = {name: record(*case) for name, case in cases.items()}
    assert [name for name, (_, actions) in recorded.items() if len(np.unique(actions, axis=0)) == 1] == []
    for name, (model, _) in cases.items():
        lrl.export_policy(model, name)
    (tmp_path / "inputs.json").write_text(json.dumps({name: inputs for name, (inputs, _) in recorded.items()}))
    found = json.loads(subprocess.check_output([sys.executable, "-c", RUNNER]))
    for name, (_, actions) in recorded.items():
        np.testing.assert_allclose(found[name], actions, rtol=1e-4, atol=1e-5, err_msg=name)


def test_the_command_writes_beside_the_checkpoint_and_lists_the_interface(tmp_path, capsys):
    score(lrl.DQN(lrl.GRU(4)), "CartPole-v1", 20, {"default_root_dir": tmp_path / "run"}, eval_episodes=1)
    assert main(["export", "run/checkpoints/last.ckpt", "--batch_size", "3"]) == 0
    assert "state: float32 [3, 4]" in capsys.readouterr().out and (tmp_path / "run/checkpoints/last.onnx").exists()
    with pytest.raises(lrl.UsageError, match=r"must end in \.onnx"):
        lrl.export_policy(lrl.load_model("run/checkpoints/last.ckpt"), "policy.zip")
