"""From the files of Stable-Baselines3 to checkpoints, without that library and without running what they hold."""
