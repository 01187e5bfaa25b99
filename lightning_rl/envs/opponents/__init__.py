"""The agents that are played inside an env, and so do not learn."""
