"""The update, eager and compiled, with its schedules and clipping."""
