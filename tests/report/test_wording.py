import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewatch.report.wording import duration, named, printable, ranges


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ([3, 1, 0, 1], "0, 1, 3"),
        ([0, 1, 2, 3, 7], "0-3, 7"),
        (range(0, 4096, 4), "0-4092 every 4"),
        ([0, 2, 3, 4, 5], "0, 2-5"),
        ([n * n for n in range(1, 40)], "1, 4, 9, 16, 25, 36 and 33 more"),
    ],
)
def test_ranges(numbers, text):
    assert ranges(numbers) == text


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sets(st.integers(0, 40), min_size=1))
def test_ranges_name_exactly_their_numbers(numbers):
    pieces = re.findall(r"(\d+)(?:-(\d+))?(?: every (\d+))?", ranges(numbers, limit=99))
    spans = [range(int(a), int(b or a) + 1, int(stride or 1)) for a, b, stride in pieces]
    assert [number for span in spans for number in span] == sorted(numbers)


def test_plurals_and_durations():
    assert [named("rank", [2]), named("stage", [0, 1])] == ["rank 2", "stages 0, 1"]
    assert [duration(s) for s in (7.4, 75, 7300)] == ["7 s", "1 min 15 s", "2 h 1 min"]
    assert duration(float("nan")) == duration(float("inf")) == "an unknown time"


def test_control_codes_are_spelled_out_and_colours_dropped():
    assert printable("\x1b[31mé\x1b[0m\x1b]0;x\x07\r\ud800\n") == "é\\x1b]0;x\\x07\\r\\ud800\n"
