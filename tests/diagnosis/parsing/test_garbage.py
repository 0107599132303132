"""Whatever the text, there is a report or a plain error, and soon."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewatch.errors import StagewatchError
from tests.diagnosis.parsing import texts
from tests.diagnosis.parsing.garbage import REPEATED, repeated
from tests.diagnosis.scenes import call, job, rank

SAMPLES = [
    "Node 7:\n3 in:\nRank 2:\n" + texts.py_spy(7, texts.IN_LOADER, parent=6),
    texts.prefixed("[rank1]: ", texts.py_spy(8, texts.IN_ALL_REDUCE)),
    texts.faulthandler(1, texts.IN_BARRIER),
    texts.timeout(0) + texts.timeout(2, "SEND") + "[1] finished collective #2, but didn't join\n",
    '[{"pid": 5, "thread_id": 1, "frames": [{"name": "f", "filename": "a.py", "line": 3}]}]',
    job(rank(call("recv", peer=1)), rank(call("barrier")), captures=1).model_dump_json(),
]
cuts = st.builds(
    lambda text, start, length: text[start : start + length],
    st.sampled_from(SAMPLES),
    st.integers(0, 300),
    st.integers(1, 4000),
)
pieces = cuts | st.text(max_size=20) | st.sampled_from(["\n", *SAMPLES, *REPEATED])


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(st.lists(pieces, max_size=8).map("".join))
def test_scraps_of_evidence_and_noise(text):
    with suppress(StagewatchError):
        assert texts.report_on(text).model_dump_json()


@pytest.mark.parametrize("unit", REPEATED, ids=ascii)
def test_long_runs_of_what_a_pattern_begins_with(unit):
    """benchmarks/parsers.py measures that these take linear time."""
    with suppress(StagewatchError):
        assert texts.report_on(repeated(unit, 20_000)).status != "confirmed"
