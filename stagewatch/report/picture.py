"""Where the boxes and arrows of the wait-for graph go: culprits on top, waiters below."""

from collections import Counter
from dataclasses import dataclass

from .graph import Graph, Node
from .wording import counted, named, shortened

HEIGHT = 70
LEAST_WIDTH = 132
LETTER_WIDTH = 6.8
GAP_X, GAP_Y = 36, 44
MARGIN = 36
ARROW_GAP = 3
LABEL_LENGTH = 32


@dataclass(frozen=True)
class Box:
    x: int
    y: int
    width: int
    culprit: bool
    lines: list[str]
    """Who, doing what, and where; each short enough for the box."""
    description: str

    @property
    def centre(self) -> int:
        return self.x + self.width // 2

    @property
    def right(self) -> int:
        return self.x + self.width


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    boxes: list[Box]
    arrows: list[str]
    """SVG paths."""
    description: str
    box_height: int = HEIGHT


def draw(graph: Graph) -> Picture:
    widths = Counter(node.row for node in graph.nodes)
    widest = max(widths.values())
    labels = [_label(node) for node in graph.nodes]
    longest = max(len(line) for lines in labels for line in lines)
    width = max(LEAST_WIDTH, round(longest * LETTER_WIDTH) + 16)
    placed: Counter[int] = Counter()
    boxes = []
    for node, lines in zip(graph.nodes, labels, strict=True):
        column = placed[node.row] + (widest - widths[node.row]) / 2
        placed[node.row] += 1
        x, y = MARGIN + round(column * (width + GAP_X)), MARGIN + node.row * (HEIGHT + GAP_Y)
        description = f"{named('rank', node.ranks, limit=32)}: {node.doing}"
        boxes.append(Box(x, y, width, node.culprit, lines, description))
    mutual = {(a, b) for a, b in graph.edges if (b, a) in graph.edges}
    who = [named("rank", node.ranks) for node in graph.nodes]
    waits = [f"{who[a]} waiting for {who[b]}" for a, b in graph.edges]
    return Picture(
        width=max(box.x for box in boxes) + width + MARGIN,
        height=max(box.y for box in boxes) + HEIGHT + MARGIN // 2,
        boxes=boxes,
        arrows=[_arrow(boxes[a], boxes[b], (a, b) in mutual) for a, b in graph.edges],
        description="; ".join(waits) or "no rank waits for another",
    )


def _label(node: Node) -> list[str]:
    details = ["culprit"] if node.culprit else []
    if len(node.ranks) > 4:
        details.append(counted(len(node.ranks), "rank"))
    if node.stages:
        details.append(named("stage", node.stages, limit=2))
    lines = [named("rank", node.ranks, limit=3), node.doing, " · ".join(details)]
    return [shortened(line, LABEL_LENGTH) for line in lines if line]


def _arrow(waiter: Box, awaited: Box, mutual: bool) -> str:
    if waiter is awaited or abs(waiter.y - awaited.y) > HEIGHT + GAP_Y:
        return _around_the_side(waiter, awaited)
    if waiter.y == awaited.y:
        return _along_the_row(waiter, awaited, mutual)
    return _between_rows(waiter, awaited, mutual)


def _between_rows(waiter: Box, awaited: Box, mutual: bool) -> str:
    up = waiter.y > awaited.y
    lane = (-16 if up else 16) if mutual else 0
    # Arrows from different columns land apart, so that their heads do not merge.
    x1, x2 = waiter.centre + lane, awaited.centre + lane
    x2 += (waiter.x - awaited.x) // 9
    y1 = waiter.y if up else waiter.y + HEIGHT
    y2 = awaited.y + HEIGHT + ARROW_GAP if up else awaited.y - ARROW_GAP
    return f"M{x1} {y1}C{x1} {y2} {x2} {y1} {x2} {y2}"


def _along_the_row(waiter: Box, awaited: Box, mutual: bool) -> str:
    right = awaited.x > waiter.x
    if abs(awaited.x - waiter.x) == waiter.width + GAP_X:
        y = waiter.y + HEIGHT // 2 + ((-10 if right else 10) if mutual else 0)
        x1 = waiter.right if right else waiter.x
        x2 = awaited.x - ARROW_GAP if right else awaited.right + ARROW_GAP
        return f"M{x1} {y}H{x2}"
    lane, rise = (40, 32) if right else (-40, 46)
    x1, x2, y = waiter.centre + lane, awaited.centre + lane, waiter.y
    return f"M{x1} {y}C{x1} {y - rise} {x2} {y - rise} {x2} {y - ARROW_GAP}"


def _around_the_side(waiter: Box, awaited: Box) -> str:
    x1, y1 = waiter.right, waiter.y + HEIGHT // 2 + 14
    x2, y2 = awaited.right + ARROW_GAP, awaited.y + HEIGHT // 2 - 14
    outside = max(x1, x2) + GAP_X
    return f"M{x1} {y1}C{outside} {y1} {outside} {y2} {x2} {y2}"
