"""d3rlpy's IQL, TD3+BC and discrete CQL on one of its own logs, and the return that they reach.

Each keeps its defaults, and gets the scaling of observations and actions that d3rlpy's examples give it.
"""

import sys
from pathlib import Path
from typing import Any

from timing import Settings, main, use_one_thread
from true_return import true_return


def measure(settings: Settings) -> dict[str, Any]:
    use_one_thread()
    import d3rlpy
    import structlog

    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    d3rlpy.seed(settings["seed"])
    with Path(settings["file"]).open("rb") as file:
        dataset = d3rlpy.dataset.ReplayBuffer(d3rlpy.dataset.InfiniteBuffer(), episodes=d3rlpy.dataset.load_v1(file))
    scalers = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    if settings["algorithm"] != "DiscreteCQL":
        scalers["action_scaler"] = d3rlpy.preprocessing.MinMaxActionScaler()
    model = getattr(d3rlpy.algos, f"{settings['algorithm']}Config")(**scalers).create(device="cpu")
    for scaler in scalers.values():
        scaler.fit_with_transition_picker(dataset.episodes, dataset.transition_picker)
    model.build_with_dataset(dataset)

    for _ in range(settings["updates"]):
        model.update(dataset.sample_transition_batch(model.batch_size))
    return {"return": true_return(model.predict, settings["env"], settings["episodes"])}


if __name__ == "__main__":
    main(measure)
