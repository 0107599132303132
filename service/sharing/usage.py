"""Each owner's time on slots, kept by day. It outlives the runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import sqlalchemy as sa

from stagewatch.protocol.views import ON_SLOTS, Goodput, Usage

from ..store.database import Row, Tx
from ..store.tables import runs, usage
from . import limits

DAY = 24 * 3600
PARTS = tuple(Goodput.model_fields)

_HOLDING = sa.select(*runs.c["owner", "ranks", "spending", "spending_since"]).where(
    runs.c.state.in_(ON_SLOTS), runs.c.command.is_(None)
)
_SUMS = (
    sa.select(
        usage.c.owner,
        sa.func.sum(usage.c.seconds * usage.c.slots).label("slot_seconds"),
        *(sa.func.sum(usage.c[part] * usage.c.slots).label(part) for part in PARTS),
    )
    .where(usage.c.day >= sa.bindparam("first_day"))
    .group_by(usage.c.owner)
)


def charge(tx: Tx, run: Row) -> None:
    """For the time since the run's `spending_since`, which the caller then moves on."""
    if run.state not in ON_SLOTS or run.command is not None:
        return
    grown = ["seconds", *filter(None, [run.spending])]
    for day, seconds in _by_day(run.spending_since, tx.now):
        key = {"run_id": run.id, "day": day, "slots": run.ranks}
        added = {name: usage.c[name] + seconds for name in grown}
        if not tx.execute(usage.update().filter_by(**key).values(added)).rowcount:
            tx.insert(usage, owner=run.owner, **key, **dict.fromkeys(grown, seconds))


def was_not_training(tx: Tx, run_id: str, seconds: float, part: str) -> None:
    """Move the run's latest training to another part, on the days and slots that it had."""
    for row in tx.all(usage.select().filter_by(run_id=run_id).order_by(usage.c.id.desc())):
        if seconds <= 0:
            return
        moved = min(seconds, row.training)
        seconds -= moved
        changes = {"training": row.training - moved, part: getattr(row, part) + moved}
        tx.update(usage, row.id, **changes)


def by_owner(tx: Tx, days: int | None) -> list[Usage]:
    """The heaviest first. Days are UTC's, and today is the last of them."""
    first_day = int(tx.now // DAY) + 1 - days if days else 0
    sums = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    for row in tx.all(_SUMS, first_day=first_day):
        sums[row.owner].update({name: getattr(row, name) for name in ("slot_seconds", *PARTS)})
    slots = Counter[str]()
    for run in tx.all(_HOLDING):
        slots[run.owner] += run.ranks
        seconds = max(0, tx.now - max(run.spending_since, first_day * DAY))
        for name in filter(None, ["slot_seconds", run.spending]):
            sums[run.owner][name] += seconds * run.ranks
    limited = {owner: row._asdict() for owner, row in limits.by_owner(tx).items()}
    found = [
        Usage.model_validate(
            {"owner": owner, "slots": slots[owner], **sums[owner], **limited.get(owner, {})}
        )
        for owner in {*sums, *limited}
    ]
    return sorted(found, key=lambda item: (-item.slot_seconds, item.owner))


def _by_day(start: float, end: float) -> Iterator[tuple[int, float]]:
    for day in range(int(start // DAY), int(end // DAY) + 1):
        if (seconds := min(end, (day + 1) * DAY) - max(start, day * DAY)) > 0:
            yield day, seconds
