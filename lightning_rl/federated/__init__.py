"""Federated learning: the module, its clients and their files."""
