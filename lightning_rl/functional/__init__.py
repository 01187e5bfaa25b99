"""Returns, advantages and losses as pure functions on tensors."""
