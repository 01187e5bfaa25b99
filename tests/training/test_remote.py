"""Runs and checkpoints at a URL."""

from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_rl as lrl
from tests import toys
from tests.algorithms.federated import tiny
from tests.runs import At, data, fit, ppo, replaying

pytestmark = pytest.mark.filterwarnings("error:The replay", "error:The state of")
ROOT = "bucket://b/run [1]"


class Bucket(MemoryFileSystem):
    """A store with no renaming, whose uploads of the file named `failing` break off half-way."""

    protocol, failing = "bucket", None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def cp_file(self, *_, **__):
        raise NotImplementedError

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)
        if "w" in mode and self.failing and path.endswith(self.failing):

            def write(contents):
                MemoryFile.write(file, contents[:100])
                raise ConnectionResetError("The connection was lost")

            file.write = write
        return file


@pytest.fixture(autouse=True)
def _bucket(monkeypatch):
    monkeypatch.setattr(Bucket, "store", {})
    monkeypatch.setattr(Bucket, "pseudo_dirs", [""])
    fsspec.register_implementation("bucket", Bucket)
    yield
    assert not list(Path().iterdir())


def stored(folder):
    return sorted(path.rpartition("/")[2] for path in Bucket.store if path.rpartition("/")[0].endswith(folder))


@pytest.mark.slow
@pytest.mark.parametrize("ckpt_path", [ROOT, f"{ROOT}/checkpoints/last.ckpt", "last"])
def test_a_run_under_a_remote_root_is_resumed_exactly_and_in_place(ckpt_path):
    whole, resumed = replaying(), replaying()
    fit(whole)
    fit(replaying(), root=ROOT, logger=True, max_epochs=1)
    fitter = fit(resumed, ckpt_path=ckpt_path, root=ROOT, logger=True)
    assert toys.same_weights(resumed, whole) and lrl.load_model(f"{ROOT}/checkpoints/last.ckpt").frames == 72
    assert len(stored("/checkpoints")) == 3 and {"config.yaml", "hparams.yaml"} < set(stored("run [1]"))
    fitter.test(resumed, data(), ckpt_path="best", verbose=False)
    assert toys.same_weights(lrl.load_policy(ROOT).actors, resumed.actors)


def test_a_second_run_gets_its_own_folder():
    for lr in (0.1, 0.2):
        fit(ppo(lr=lr), root=ROOT, max_epochs=1)
    assert (lrl.load_model(f"{ROOT}/checkpoints").lr, lrl.load_model(ROOT).lr) == (0.1, 0.2)


def test_a_callback_and_save_checkpoint_write_to_a_url():
    whole, resumed = replaying(), replaying()
    fit(whole, data(total_frames=96))
    theirs = ModelCheckpoint("bucket://b/theirs", every_n_train_steps=4, save_last=True)
    fit(replaying(), root=ROOT, callbacks=[theirs]).save_checkpoint("bucket://b/mine.ckpt")
    assert [name[:11] for name in stored("theirs")] == ["epoch=2-ste", "last.ckpt", "last.replay"]
    fit(resumed, data(total_frames=96), "bucket://b/mine.ckpt")
    assert toys.same_weights(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["last.ckpt", "rank0.pt"])
def test_an_upload_that_breaks_off_leaves_the_last_save_whole(name, monkeypatch):
    whole, resumed = replaying(), replaying()
    fit(whole)
    with pytest.raises(lrl.RunError, match=r"connection was lost. The previous checkpoint is unchanged"):
        fit(replaying(), root=ROOT, callbacks=[At(1, 0, lambda: monkeypatch.setattr(Bucket, "failing", name))])
    assert len(stored("/checkpoints")) == 3
    fit(resumed, ckpt_path=ROOT)
    assert toys.same_weights(resumed, whole)


def test_a_federation_keeps_its_clients_files_there():
    whole = tiny.fit()
    tiny.fit(default_root_dir=ROOT, max_epochs=1)
    resumed = tiny.fit(ckpt_path=ROOT, default_root_dir=ROOT)
    assert toys.same_weights(resumed, whole)
    assert stored("/clients") == ["client_0.ckpt", "client_1.ckpt"] and len(stored("/returns")) == 2
    assert toys.same_weights(lrl.load_model(f"{ROOT}/checkpoints/clients/client_1.ckpt"), resumed.clients[1].model)


def test_an_unknown_protocol_is_named():
    with pytest.raises(lrl.UsageError, match=r"Cannot open nowhere://x/best.ckpt: Protocol not known"):
        lrl.load_policy("nowhere://x/best.ckpt")
