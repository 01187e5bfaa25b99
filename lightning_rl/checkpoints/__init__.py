"""The checkpoint format, saving, resuming and the run's folder."""
