"""d3rlpy's Decision Transformer, timed over sampling and updating. The logging of its `fit` is left out."""

import sys
from typing import Any

from timing import Settings, Stopwatch, main, use_one_thread


def measure(settings: Settings) -> dict[str, Any]:
    use_one_thread()
    import d3rlpy
    import numpy as np
    import structlog

    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    dataset = d3rlpy.dataset.MDPDataset(**np.load(settings["file"]))
    model = d3rlpy.algos.DecisionTransformerConfig(
        batch_size=settings["batch_size"],
        context_size=settings["context_length"],
        num_layers=settings["num_layers"],
        num_heads=settings["num_heads"],
        # One linear layer embeds the state and sets the width, as in d3rlpy's reproduction of the paper.
        encoder_factory=d3rlpy.models.VectorEncoderFactory([settings["hidden_size"]], exclude_last_activation=True),
        optim_factory=d3rlpy.optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25),
    ).create(device="cpu")
    model.build_with_dataset(dataset)

    stopwatch, start = Stopwatch(), settings["warmup_frames"]
    for update in range(start + settings["frames"]):
        if update == start:
            stopwatch.begin_steady(start)
        model.update(dataset.sample_trajectory_batch(settings["batch_size"], settings["context_length"]))
    return stopwatch.result(start + settings["frames"])


if __name__ == "__main__":
    main(measure)
