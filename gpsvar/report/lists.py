"""Lists that are too long to print whole."""

from collections.abc import Iterable
from typing import Any

MOST_NAMED = 100
NAMED = 20  # of more than that


def abridged(names: Iterable[Any]) -> list[str]:
    """All the names; or of very many, such as thousands of flags, the first few and a count of the others."""
    own = list(map(str, names))
    return own if len(own) <= MOST_NAMED else [*own[:NAMED], f"{len(own) - NAMED:,} others"]
