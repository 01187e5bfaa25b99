"""A run's settings: from config files, flags and checkpoints to a model, its data and a Trainer."""
