"""Videos of a policy: as a file, or in TensorBoard."""

import io
import math
from contextlib import closing
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.playing import play
from lightning_rl.envs.making import EnvMaker
from lightning_rl.envs.rendering import filmed, prepare_headless
from lightning_rl.errors import UsageError, check_count, import_extra
from lightning_rl.federated.module import Federated
from lightning_rl.seeding import derive_seed, isolated

# Browsers slow faster GIFs down, so frames are dropped to keep real time.
FASTEST_GIF = 30


class VideoFile:
    """Writes every step that `maker`'s envs take to an .mp4 or a .gif file. Play in one env at a time.

    Attributes:
        maker: The env, set up to be filmed.
    """

    def __init__(self, maker: EnvMaker, path: str | Path) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() not in (".mp4", ".gif"):
            raise UsageError(f"A video's name must end in .mp4 or .gif, not {self.path.name!r}.")
        is_gif = self.path.suffix.lower() == ".gif"
        imageio = import_extra("imageio.v2", "video")
        if not is_gif:
            import_extra("imageio_ffmpeg", "video")
        self.maker, fps = filmed(maker, self._add)
        self._steps = 0
        if is_gif:
            self._stride = math.ceil(fps / FASTEST_GIF)
            options = {"duration": 1000 * self._stride / fps, "loop": 0}
        else:
            self._stride = 1
            options = {"fps": fps, "macro_block_size": 2}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = imageio.get_writer(self.path, **options)
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error}.") from None

    def _add(self, picture: np.ndarray) -> None:
        if self._steps % self._stride == 0:
            self._writer.append_data(picture)
        self._steps += 1

    def close(self) -> None:
        """Finish the file."""
        self._writer.close()


class LogVideos(L.Callback):
    """Logs one deterministic episode to TensorBoard as "eval/video", which shows under Images.

    Args:
        every_n_epochs: The epochs between two videos. The last evaluation always has one.
    """

    def __init__(self, every_n_epochs: int = 5) -> None:
        self.every_n_epochs = check_count("every_n_epochs", every_n_epochs)
        self._pictures: list[np.ndarray] = []
        prepare_headless()

    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        import_extra("PIL", "video")
        data = trainer.datamodule
        if not isinstance(data, ExperienceDataModule) or data.evaluator.maker is None:
            raise UsageError("LogVideos needs an env to film. Give the DataModule an eval_env.")
        with isolated():
            self._maker, self._fps = filmed(data.evaluator.maker, self._pictures.append)

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        if not (trainer.fast_dev_run or any(isinstance(logger, TensorBoardLogger) for logger in trainer.loggers)):
            raise UsageError("LogVideos writes to TensorBoard. Keep the default logger, or add a TensorBoardLogger.")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        due = trainer.should_stop or (trainer.current_epoch + 1) % self.every_n_epochs == 0
        if not due or trainer.sanity_checking or trainer.state.fn != "fit" or not trainer.is_global_zero:
            return
        seed = derive_seed(trainer.datamodule.run_seed, "video")
        player = pl_module
        if isinstance(pl_module, Federated):  # Its first client may have weights of its own.
            player = pl_module.players.get(0, pl_module)
        with isolated(), closing(self._maker.open(1, seed)) as envs:
            play(envs, player.actors.for_team(envs.spaces), 1, seed, pl_module.device)
        summary = self._as_summary()
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment._get_file_writer().add_summary(summary, trainer.datamodule.stream.step)

    def _as_summary(self) -> Any:
        """Encode the pictures as a GIF. `SummaryWriter.add_video` needs an old release of moviepy."""
        from PIL import Image
        from tensorboard.compat.proto.summary_pb2 import Summary

        stride = math.ceil(self._fps / FASTEST_GIF)
        gif = io.BytesIO()
        first, *rest = (Image.fromarray(picture) for picture in self._pictures[::stride])
        self._pictures.clear()
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 * stride / self._fps, loop=0)
        image = Summary.Image(height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue())
        return Summary(value=[Summary.Value(tag="eval/video", image=image)])
