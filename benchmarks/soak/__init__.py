"""Whether runs survive kills, long training and the loss of a host."""
