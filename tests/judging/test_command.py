import subprocess
import sys
from pathlib import Path

import pytest

import lightning_rl as lrl
from tests.judging.plants import HERE, checkpoint, half, idle

HALF, IDLE, ECHO = f"{HERE}:half", f"{HERE}:idle", f"--env={HERE}:Echo"
SHORT = {"max_episode_steps": 4}
WITHOUT_LIGHTNING = """
import sys
from lightning_rl.cli import main
assert main(["evaluate", "plain", "random", "--episodes=2"]) == 0
assert not {"lightning", "torchrl", "pandas", "matplotlib"} & sys.modules.keys()
"""


def returns(report):
    return {row["name"]: row["returns"] for row in report["ranking"]}


def test_the_command_reports_what_python_does(command):
    expected = lrl.evaluate({IDLE: idle, HALF: half, "random": "random"}, f"{HERE}:Echo", info_keys=["effort:sum"])
    words = ("evaluate", IDLE, HALF, "random", ECHO, "--info_keys", "effort:sum")
    assert command.report(*words) == expected.to_dict() | {"picture": None}
    assert command(*words) == 0 and command.out == f"{expected}\n"
    assert command.out.startswith(f"{HERE}:Echo, 100 episodes, with 95% intervals:\nmetric ")


def test_a_grid_is_played_and_drawn(command):
    words = ("evaluate", HALF, f"{HERE}:Ramp", ECHO, "--episodes=3", "--grid", "gain=1,-1e1", "--grid=steps=2")
    report = command.report(*words)
    rows = [(row["env_kwargs"], row["name"] == HALF, round(row["difference"], 4)) for row in report["ranking"]]
    first, second = {"gain": 1, "steps": 2}, {"gain": -10, "steps": 2}
    assert rows == [(first, True, 0), (first, False, -0.7), (second, False, 0), (second, True, -7)]
    assert Path(report["picture"]).read_bytes().startswith(b"\x89PNG")
    assert command(*words, "-o", "out/gains.svg") == 0 and command.out.endswith("Wrote out/gains.svg\n")


@pytest.mark.slow
def test_checkpoints_play_the_episodes_that_they_play_alone(command):
    plain, held = checkpoint("plain", **SHORT), checkpoint("random", action_repeat=2, frame_stack=2, **SHORT)
    alone = {name: command.report("evaluate", name, "--episodes=23")["returns"] for name in (plain, held)}
    for more in ([], ["--config=plain/config.yaml"]):
        together = returns(command.report("evaluate", plain, held, HALF, "--episodes=23", *more))
        assert together == alone | {HALF: list(lrl.evaluate(half, "Pendulum-v1", 23, **SHORT).returns)}
    (row,) = command.report("evaluate", plain, "--random", "--grid=g=10.0", "--episodes=20")["ranking"]
    assert row["returns"] == command.report("evaluate", plain, "--random")["returns"]
    assert command("evaluate", plain, "--episodes=2") == 0
    assert [line.partition(":")[0] for line in command.out.splitlines()] == [
        "Pendulum-v1, 2 episodes",
        "return",
        "length",
    ]

    subprocess.run([sys.executable, "-c", WITHOUT_LIGHTNING], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.slow
def test_what_the_runs_leave_open_is_settled_as_advised(command):
    plain, longer = checkpoint("plain", **SHORT), checkpoint("longer", max_episode_steps=5)
    assert "Choose it for all with --max_episode_steps." in command.refusal("evaluate", plain, longer)
    assert command.report("evaluate", plain, longer, "--max_episode_steps=2")["length"] == 2

    taxed = checkpoint("taxed", wrappers=[f"{HERE}.Taxed"], **SHORT)
    words = ("evaluate", taxed, HALF, "--episodes=2")
    assert "taxed: " in command.refusal(*words) and "--config" in command.err
    words += ("--config=taxed/config.yaml",)
    assert f"Taxed, which may change the task, and {HALF} does not" in command.refusal(*words)
    for_all = returns(command.report(*words, "--wrappers", f"[{HERE}.Taxed]"))
    for_one = returns(command.report(*words, "--wrappers", f"{{{HALF!r}: []}}"))
    assert for_all[taxed] == for_one[taxed] and for_all[HALF] == pytest.approx([x - 4 for x in for_one[HALF]])
    assert "--config gives plain other wrappers" in command.refusal("evaluate", taxed, plain, words[-1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (HALF, "Name one with --env"),
        (f"{HALF} {IDLE} --random", "name random as a policy"),
        (f"{HALF} {IDLE} --video x.gif", "one policy in one env"),
        (f"{HERE}:hafl {ECHO}", "Cannot import the policy"),
        (f"{HALF} absent {ECHO}", "no checkpoint file at absent"),
        (f"{HALF} {ECHO} --grid gain", "as --grid g=8,10,12"),
        (f"{HALF} {ECHO} --grid gain=[1", "as --grid g=8,10,12"),
        (f"{HALF} {ECHO} --grid gain=1 --grid gain=2", "names gain twice"),
        (f"{HALF} {ECHO} --grid gian=1,2", "unexpected keyword argument 'gian'"),
        (f"{HALF} {ECHO} " + " ".join(f"--grid {key}=1,2,3,4,5,6" for key in "abc"), "would have 36 panels"),
        (f"{HALF} {ECHO} -o picture.txt", "End its name in one of"),
        (f"{HALF} {ECHO} -o tiny.yaml/picture.png", "Choose another place"),
        (f"{HALF} --env CartPole-v1", "returned 0.5, which is not in Discrete(2)"),
    ],
)
def test_a_wrong_command(command, words, message):
    assert message in command.refusal("evaluate", *words.split())
