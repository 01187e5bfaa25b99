"""The Lightning callbacks that carry a run. Each has one job."""
