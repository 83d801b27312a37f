"""The private attributes of transformers' layers and weights. transformers is not imported."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def mark_as_initialized(weight: Any) -> None:
    """Stops transformers from initializing this tensor, or tensors of this class, after loading."""
    weight._is_hf_initialized = True


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """Returns the method that turns the experts' joined gate and up projections into one result."""
    gate: Callable[[Tensor], Tensor] = experts._apply_gate
    return gate


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_of_each_row: Tensor) -> Tensor:
    normalized: Tensor = experts._apply_post_expert_norm(rows, expert_of_each_row)
    return normalized
