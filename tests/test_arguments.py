"""What is saved of a constructor's arguments, and the checksums of what cannot be."""

import inspect
import warnings

import pytest

import lightning_rl as lrl
from lightning_rl.arguments import hide_secrets, secrets_in, to_plain
from lightning_rl.data.checksums import own_code

ENV = """
LIMIT = 5
class Env:
    gravity = 9
    def step(self, *, scale=2):
        return [1, 3], "left", LIMIT, self.gravity, scale
"""


@pytest.mark.parametrize(
    "value",
    [
        "https://example.invalid/?page=1&access_token=hunter2",
        "host=db password=hunter2",
        [("Accept", "json"), ("Authorization", "Bearer hunter2")],
        (["api_key", "hunter2"],),
    ],
)
def test_a_secret_is_found_in_text_and_in_a_pair(value):
    for plain in (hide_secrets({"source": value}), to_plain({"env_kwargs": {"source": value}})):
        assert "hunter2" not in repr(plain) and secrets_in(plain) == []


@pytest.mark.parametrize("value", ["logs/token=BTC/day=1.parquet", "host=db user=me", ["token", "price"], "tokens=3"])
def test_other_text_is_no_secret(value):
    assert secrets_in({"source": value}) == []


def test_a_default_that_building_works_out_is_not_an_assignment():
    model = lrl.BC().build(lrl.RolloutDataModule("Pendulum-v1").spaces)
    with warnings.catch_warnings(action="error"):
        model.take_over_attributes()
    assert model.arguments["context_length"] is None


def test_a_class_shows_its_constructors_signature():
    assert list(inspect.signature(lrl.PPO).parameters)[:2] == ["actor", "critic"]


@pytest.mark.parametrize("edit", [("= 5", "= 6"), ("= 9", "= 8"), ("=2", "=4"), ("1, 3", "1, 7"), ("left", "right")])
def test_the_checksum_of_code_sees_constants_wherever_they_stand(edit):
    def checksum(source):
        module = {"__name__": "own_env"}
        exec(source, module)
        return own_code(module["Env"])

    assert checksum(ENV) == checksum("# A comment.\n" + ENV) != checksum(ENV.replace(*edit))
