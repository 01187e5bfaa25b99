"""Many runs from one command: seeds, grids and searches. Each run is a `fit` in a process of its own."""
