"""d3rlpy's Decision Transformer, IQL and TD3+BC, timed over sampling and updating, without the logging of `fit`."""

import sys
from typing import Any

from timing import Settings, Turns, main, use_one_thread


def measure(settings: Settings) -> None:
    use_one_thread()
    import d3rlpy
    import numpy as np
    import structlog

    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    dataset = d3rlpy.dataset.MDPDataset(**np.load(settings["file"]))
    transformer = settings["algorithm"] == "DecisionTransformer"
    config = transformer_config(settings) if transformer else q_learning_config(settings, dataset)
    model = config.create(device="cpu")
    model.build_with_dataset(dataset)

    turns = Turns(settings)
    for update in range(settings["total_frames"]):
        turns.mark(update)
        if transformer:
            model.update(dataset.sample_trajectory_batch(settings["batch_size"], settings["context_length"]))
        else:
            model.update(dataset.sample_transition_batch(settings["batch_size"]))


def transformer_config(settings: Settings) -> Any:
    import d3rlpy

    return d3rlpy.algos.DecisionTransformerConfig(
        batch_size=settings["batch_size"],
        context_size=settings["context_length"],
        num_layers=settings["num_layers"],
        num_heads=settings["num_heads"],
        # One linear layer embeds the state and sets the width, as in d3rlpy's reproduction of the paper.
        encoder_factory=d3rlpy.models.VectorEncoderFactory([settings["hidden_size"]], exclude_last_activation=True),
        optim_factory=d3rlpy.optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25),
    )


def q_learning_config(settings: Settings, dataset: Any) -> Any:
    """Both have two critics, as ours do, and TD3+BC's actor learns at every second update. Observations are scaled."""
    import d3rlpy

    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    scaler.fit_with_transition_picker(dataset.episodes[:10], dataset.transition_picker)
    network = d3rlpy.models.VectorEncoderFactory(settings["hidden_sizes"], settings["activation"])
    arguments = {
        "batch_size": settings["batch_size"],
        "observation_scaler": scaler,
        "actor_encoder_factory": network,
        "critic_encoder_factory": network,
    }
    if settings["algorithm"] == "IQL":
        return d3rlpy.algos.IQLConfig(value_encoder_factory=network, **arguments)
    return d3rlpy.algos.TD3PlusBCConfig(**arguments)


if __name__ == "__main__":
    main(measure)
