"""A flat file of token ids, which is what every kind of source comes down to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype[Any]
    count: int
    document_cuts: tuple[int, int] | None = None
    """Where the validation and the test split start, if the file has an index of documents."""

    def map(self) -> NDArray[Any]:
        return np.memmap(self.path, dtype=self.dtype, mode="r", shape=(self.count,))


def split_points(count: int, split: tuple[float, float, float]) -> tuple[int, int]:
    """Where the validation and the test share of `count` things start, rounded as by Megatron."""
    train, validation, _ = (share / sum(split) for share in split)
    return round(train * count), round((train + validation) * count)
