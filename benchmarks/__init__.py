"""The commands behind the manual's figures. Each is run from the repository's root, as `python -m benchmarks...`."""
