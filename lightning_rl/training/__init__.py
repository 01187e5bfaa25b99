"""What every algorithm shares: the base module, evaluation, checkpoints and the compiled update."""
