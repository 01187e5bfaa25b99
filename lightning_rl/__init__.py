"""Reinforcement learning as PyTorch Lightning modules."""
