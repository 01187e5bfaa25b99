"""sb3-contrib's recurrent PPO, with one LSTM for the actor and one for the critic."""

from sb3_family import ppo_arguments, time_training, torch_network
from timing import Settings, main, use_one_thread


def measure(settings: Settings) -> dict[str, float]:
    use_one_thread()
    from sb3_contrib import RecurrentPPO

    network = torch_network(settings) | {"lstm_hidden_size": settings["recurrent_size"]}
    return time_training(RecurrentPPO("MlpLstmPolicy", policy_kwargs=network, **ppo_arguments(settings)), settings)


if __name__ == "__main__":
    main(measure)
