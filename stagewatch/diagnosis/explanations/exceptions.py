"""Ranks that block while they handle an exception, which is then never printed."""

import re
from collections.abc import Sequence

from .. import frames as stack
from ..evidence import HandledException
from ..findings import Finding
from ..job import Job, Rank
from ..phrases import at, line_of, party, sentence, who
from .advice import ADVICE

_CAUSED_BY_OTHERS = re.compile(
    r"Connection (?:closed|reset) by peer|Timed out waiting|Watchdog caught|NCCL communicator was"
    r"|Dist(?:Backend|Network|Store)Error|gloo/transport|KeyboardInterrupt|SignalException"
)
LONGEST_SUMMARY = 200


def is_consequence(exception: HandledException) -> bool:
    return _CAUSED_BY_OTHERS.search(exception.summary) is not None


def quoted(exception: HandledException) -> str:
    first_line = exception.summary.strip().partition("\n")[0].replace("`", "'")
    return f"`{first_line[:LONGEST_SUMMARY]}`"


def explain(job: Job, stuck: Sequence[Rank]) -> Finding | None:
    """The finding for those of the stuck ranks whose exception sets them apart."""
    raised = {rank: error for rank in stuck if (error := rank.evidence.exception)}
    raised = {r: error for r, error in raised.items() if not is_consequence(error)} or raised
    if not raised:
        return None
    first, exception = next(iter(raised.items()))
    if len(job.ranks) > 1 and all(_handles(rank, exception) for rank in job.ranks):
        return None
    alike = [rank for rank, error in raised.items() if error.summary == exception.summary]
    call = stack.communication(first.main.frames)
    summary = sentence(
        f"{who(alike)} raised {quoted(exception)}{at(exception.location)}, and then "
        f"blocked{f' in {call}' if call else ''}{at(line_of(first))} while handling it"
    )
    culprits = {
        rank: party(rank, f"handling {quoted(error)}", error.location or line_of(rank))
        for rank, error in raised.items()
    }
    return Finding("hidden_exception", summary, ADVICE["hidden_exception"], culprits)


def _handles(rank: Rank, exception: HandledException) -> bool:
    own = rank.evidence.exception
    return own is not None and own.summary == exception.summary
