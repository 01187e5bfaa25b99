"""The checkpoint format and its migrations, saving, loading, resuming and the run's folder."""
