"""`data.skip`: from samples read to positions in the shuffled order."""

from collections.abc import Iterable


class Skips:
    """Ranges [first, end) of positions that are left out. They may overlap, in any order."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._ranges: list[tuple[int, int]] = []
        covered = 0
        for first, end in sorted(ranges):
            if end > max(first, covered):
                self._ranges.append((max(first, covered), end))
                covered = end

    def position(self, consumed: int) -> int:
        """Where in the order the sample stands that is read after `consumed` others."""
        position = consumed
        for first, end in self._ranges:
            if position < first:
                break
            position += end - first
        return position
