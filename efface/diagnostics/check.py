"""The result of one installation check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    result: Literal["ok", "warning", "problem"]
    detail: str
