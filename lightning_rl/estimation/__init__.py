"""Estimating a policy's return from a log, before it is deployed."""
