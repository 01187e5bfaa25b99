"""The type of what is saved."""

from typing import Any

# A checkpoint, or a part of one. It holds only tensors and plain values, so that it loads with `weights_only=True`.
State = dict[str, Any]
