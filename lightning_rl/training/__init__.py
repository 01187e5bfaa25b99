"""The loop, the update, and the callbacks that carry a run under a Trainer."""
