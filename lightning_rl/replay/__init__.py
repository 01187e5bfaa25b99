"""What replay algorithms sample from: a replay, a log or a mixture, behind the one interface `Sampler`."""
