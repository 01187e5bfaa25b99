"""The names that Stable-Baselines3 and CleanRL have for our settings, as hints for those who type them here."""

from collections.abc import Collection

from lightning_rl.errors import suggestion

# Their names, then our settings that do the job, and what else to know. The first setting that a class has is offered.
_TABLE = (
    ("learning_rate policy_lr", "model.lr", ""),
    ("q_lr", "model.critic_lr", ""),
    ("anneal_lr", "model.schedule", "It is 'linear' or 'constant'."),
    ("n_steps num_steps", "model.rollout_steps", ""),
    ("n_epochs", "model.update_epochs", ""),
    ("minibatch_size", "model.batch_size", ""),
    ("num_minibatches", "model.batch_size", "It is num_envs * rollout_steps / num_minibatches."),
    ("clip_coef", "model.clip_range", ""),
    ("clip_range_vf", "model.value_clip_range", ""),
    ("clip_vloss", "model.value_clip_range", "It is the range itself."),
    ("ent_coef", "model.entropy_weight model.temperature", ""),
    ("alpha", "model.temperature", ""),
    ("autotune", "model.learn_temperature", ""),
    ("vf_coef", "model.critic_weight", ""),
    ("normalize_advantage norm_adv", "model.normalize_advantages", ""),
    ("norm_obs", "model.observation_scaling", "Give 'running'."),
    ("norm_reward", "model.normalize_rewards", ""),
    ("log_std_init", "model.initial_std", "It is the deviation itself, in half-widths of the action bounds."),
    ("policy policy_kwargs net_arch", "model.actor model.critic", "It takes a network, such as MLP([256, 256])."),
    ("buffer_size", "model.replay_size", ""),
    ("learning_starts", "model.prefill_frames", ""),
    ("train_freq gradient_steps", "model.updates_per_frame", "It is gradient_steps / (train_freq * num_envs)."),
    ("train_frequency", "model.updates_per_frame", "It is 1 / (train_frequency * num_envs)."),
    (
        "target_update_interval target_network_frequency",
        "model.target_interval",
        "It counts updates, and copies the targets whole. Leave it out to move them by tau.",
    ),
    ("exploration_initial_eps start_e", "model.epsilon_start", ""),
    ("exploration_final_eps end_e", "model.epsilon_end", ""),
    ("exploration_fraction", "model.epsilon_frames", "It counts frames."),
    ("n_sampled_goal", "model.hindsight_goals", ""),
    ("action_noise exploration_noise", "model.noise_std", "It is in half-widths of the action bounds."),
    ("policy_delay policy_frequency", "model.actor_interval", ""),
    ("target_policy_noise policy_noise", "model.target_noise_std", ""),
    ("noise_clip", "model.target_noise_clip", ""),
    ("env env_id", "data.env data.eval_env", ""),
    ("n_envs", "data.num_envs", ""),
    ("total_timesteps n_timesteps", "data.total_frames", ""),
    ("seed", "data.seed", ""),
    ("n_stack", "data.frame_stack", ""),
    ("eval_freq", "data.frames_per_epoch", "It counts frames over all envs."),
    ("n_eval_episodes", "data.eval_episodes", ""),
    ("device cuda", "trainer.accelerator", ""),
    ("tensorboard_log", "trainer.default_root_dir", ""),
    ("track wandb_project_name", "trainer.logger", "It takes Lightning's WandbLogger."),
    ("verbose progress_bar", "trainer.enable_progress_bar", ""),
)
FOREIGN = {name: (ours.split(), note) for names, ours, note in _TABLE for name in names.split()}
OWNERS = {"model": "the algorithm", "data": "the DataModule", "trainer": "the Trainer"}
_SECTIONS = {"Algorithm": "model", "ExperienceDataModule": "data", "Trainer": "trainer"}


def our_settings(name: str) -> tuple[list[str], str]:
    """Return the dotted keys that another library's name may stand for, and what else to know."""
    return FOREIGN.get(name.replace("-", "_"), ([], ""))


def argument_hint(name: str, known: Collection[str], owner: type = object) -> str:
    """Like `suggestion` among `owner`'s arguments, but another library's name leads to ours, wherever that is."""
    keys, note = our_settings(name)
    if f"{name}s" in known:  # On the Trainer, "device" is a slip for "devices".
        return suggestion(name, known)
    for key in keys:
        if (own := key.partition(".")[2]) in known:
            return f" Did you mean {own!r}? {note}".rstrip()
    section = next((_SECTIONS[base.__name__] for base in owner.__mro__ if base.__name__ in _SECTIONS), None)
    if not (keys and section):
        return suggestion(name, known)
    home, _, own = keys[0].partition(".")
    if home == section:  # This class has no such setting, and a name that is merely near would mean something else.
        return ""
    return f" Did you mean {keys[0]!r}, an argument of {OWNERS[home]}? {note}".rstrip()
