"""Defines the result of one planning step: a value, its origin and any notices."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Decision(Generic[T]):
    value: T
    origin: str = ""  # what decided it, as `archfit plan` shows it
    notices: tuple[str, ...] = ()  # what the user should know about it
