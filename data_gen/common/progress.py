"""Shows that a loop is still going."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def shown(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """With a progress bar, if it takes over two seconds."""
    return tqdm(items, label, total, delay=2, mininterval=1, leave=False)
