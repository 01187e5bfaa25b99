"""sb3-contrib's recurrent PPO, with one LSTM for the actor and one for the critic."""

from sb3_family import ppo_arguments, torch_network, train_in_turns
from timing import Settings, main, use_one_thread


def measure(settings: Settings) -> None:
    use_one_thread()
    from sb3_contrib import RecurrentPPO

    network = torch_network(settings) | {"lstm_hidden_size": settings["recurrent_size"]}
    train_in_turns(RecurrentPPO("MlpLstmPolicy", policy_kwargs=network, **ppo_arguments(settings)), settings)


if __name__ == "__main__":
    main(measure)
