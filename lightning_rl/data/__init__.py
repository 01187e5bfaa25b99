"""Collectors, replay, logged trajectories and the DataModules that serve them."""
