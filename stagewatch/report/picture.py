"""Where the boxes and arrows of the wait-for graph go: culprits on top, waiters below."""

from collections import Counter
from dataclasses import dataclass

from .graph import Graph, Node
from .wording import counted, named

WIDTH, HEIGHT = 232, 70
GAP_X, GAP_Y = 36, 44
MARGIN = 48
ARROW_GAP = 3
LABEL_LENGTH = 32


@dataclass(frozen=True)
class Box:
    x: int
    y: int
    culprit: bool
    lines: list[str]
    """Who, doing what, and where; each short enough for the box."""
    description: str


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    boxes: list[Box]
    arrows: list[str]
    """SVG paths."""
    description: str
    box_width: int = WIDTH
    box_height: int = HEIGHT


def draw(graph: Graph) -> Picture:
    widths = Counter(node.row for node in graph.nodes)
    widest = max(widths.values())
    placed: Counter[int] = Counter()
    boxes = []
    for node in graph.nodes:
        column = placed[node.row] + (widest - widths[node.row]) / 2
        placed[node.row] += 1
        x, y = MARGIN + round(column * (WIDTH + GAP_X)), MARGIN + node.row * (HEIGHT + GAP_Y)
        boxes.append(_box(node, x, y))
    mutual = {(a, b) for a, b in graph.edges if (b, a) in graph.edges}
    who = [named("rank", node.ranks) for node in graph.nodes]
    return Picture(
        width=max(box.x for box in boxes) + WIDTH + MARGIN,
        height=max(box.y for box in boxes) + HEIGHT + MARGIN,
        boxes=boxes,
        arrows=[_arrow(boxes[a], boxes[b], (a, b) in mutual) for a, b in graph.edges],
        description="; ".join(f"{who[a]} waiting for {who[b]}" for a, b in graph.edges),
    )


def _box(node: Node, x: int, y: int) -> Box:
    details = ["culprit"] if node.culprit else []
    if len(node.ranks) > 4:
        details.append(counted(len(node.ranks), "rank"))
    if node.stages:
        details.append(named("stage", node.stages, limit=2))
    lines = [named("rank", node.ranks, limit=3), node.doing, " · ".join(details)]
    description = f"{named('rank', node.ranks, limit=32)}: {node.doing}"
    return Box(x, y, node.culprit, [_fit(line) for line in lines if line], description)


def _fit(line: str) -> str:
    return line if len(line) <= LABEL_LENGTH else line[: LABEL_LENGTH - 1] + "…"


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
    x1, x2 = waiter.x + WIDTH // 2 + lane, awaited.x + WIDTH // 2 + lane
    x2 += (waiter.x - awaited.x) // 9
    y1 = waiter.y if up else waiter.y + HEIGHT
    y2 = awaited.y + HEIGHT + ARROW_GAP if up else awaited.y - ARROW_GAP
    return f"M{x1} {y1}C{x1} {y2} {x2} {y1} {x2} {y2}"


def _along_the_row(waiter: Box, awaited: Box, mutual: bool) -> str:
    right = awaited.x > waiter.x
    if abs(awaited.x - waiter.x) == WIDTH + GAP_X:
        y = waiter.y + HEIGHT // 2 + ((-10 if right else 10) if mutual else 0)
        x1 = waiter.x + WIDTH if right else waiter.x
        x2 = awaited.x - ARROW_GAP if right else awaited.x + WIDTH + ARROW_GAP
        return f"M{x1} {y}H{x2}"
    lane, rise = (40, 36) if right else (-40, 52)
    x1, x2, y = waiter.x + WIDTH // 2 + lane, awaited.x + WIDTH // 2 + lane, waiter.y
    return f"M{x1} {y}C{x1} {y - rise} {x2} {y - rise} {x2} {y - ARROW_GAP}"


def _around_the_side(waiter: Box, awaited: Box) -> str:
    x1, y1 = waiter.x + WIDTH, waiter.y + HEIGHT // 2 + 14
    x2, y2 = awaited.x + WIDTH + ARROW_GAP, awaited.y + HEIGHT // 2 - 14
    outside = max(x1, x2) + GAP_X
    return f"M{x1} {y1}C{outside} {y1} {outside} {y2} {x2} {y2}"
