"""Playing policies on the same episodes, and comparing them: `lightning_rl.evaluate` and the command."""
