"""Making envs of every supported kind and stepping them as one batch."""
