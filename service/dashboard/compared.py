"""The runs of the compare page. One that has been deleted does not keep the others from it."""

from pydantic import BaseModel

from stagewatch.protocol.views import Run

from ..api.auth import CAN_READ, TheService
from ..api.comparison import MAX_RUNS
from ..api.parameters import Names
from ..api.routing import guarded_router
from ..errors import Conflict, Invalid, NotFound
from ..runs import labels, lookup
from .differences import Difference, differences

router = guarded_router("/compare", "dashboard", CAN_READ)


class Compared(BaseModel):
    runs: list[Run]
    missing: list[str]
    differences: list[Difference]


@router.get("/runs", include_in_schema=False)
def get_compared(service: TheService, run: Names, tag: Names) -> Compared:
    found, missing = {}, []
    with service.db.read() as tx:
        for reference in run:
            try:
                row = lookup.find(tx, reference)
                found[row.id] = row
            except (NotFound, Conflict):
                missing.append(reference)
        if tag:
            found |= {row.id: row for row in labels.runs_with(tx, tag, MAX_RUNS + 1)}
        if len(found) > MAX_RUNS:
            raise Invalid("run", f"at most {MAX_RUNS} runs can be compared; name fewer")
        runs = [lookup.view(row, tx.now) for row in found.values()]
    specs = [(row.owner, row.spec) for row in found.values()]
    return Compared(runs=runs, missing=missing, differences=differences(specs))
