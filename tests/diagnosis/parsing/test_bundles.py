"""Saved evidence."""

import json

import pytest

from stagewatch.diagnosis.evidence import BUNDLE_VERSION
from stagewatch.diagnosis.parsing.read import read_evidence
from stagewatch.errors import StagewatchError
from tests.diagnosis.parsing.texts import report_on
from tests.diagnosis.scenes import call, job, rank, verdict


def cycle():
    return job(rank(call("recv", peer=1)), rank(call("recv", peer=0)))


def test_a_bundle_comes_back_whole():
    sorted_keys = json.dumps(cycle().model_dump(mode="json"), sort_keys=True, indent=2)
    assert read_evidence([("saved", "\ufeff" + sorted_keys)]) == cycle()


@pytest.mark.parametrize("form", ["```json\n{}\n```", "\r\n```\r\n{}\r\n```\r\n\r\n"])
def test_a_bundle_in_a_code_fence_comes_back_whole(form):
    assert read_evidence([("pasted", form.format(cycle().model_dump_json()))]) == cycle()


def test_a_bundle_that_is_cut_short_gives_its_whole_captures():
    report = report_on(cycle().model_dump_json()[:-200])
    assert verdict(report) == ("wait_cycle", [0, 1], "likely")
    assert "cut short" in report.notes[0]


def test_the_bundles_of_two_nodes_are_joined():
    halves = cycle(), cycle()
    for index, half in enumerate(halves):
        del half.captures[-1].nodes[0].ranks[index]
    report = report_on(*(half.model_dump_json() for half in halves))
    assert verdict(report) == ("wait_cycle", [0, 1], "likely")


def test_of_two_stalls_the_last_is_read():
    report = report_on(cycle().model_dump_json(), job(rank(state="stopped")).model_dump_json())
    assert report.cause == "rank_frozen"
    assert "only the last" in report.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"version": BUNDLE_VERSION + 1, "captures": "new"}), "upgrade"),
        (cycle().model_dump_json().replace('"blocked"', '"lost"'), "calls.0.state"),
        (job(rank(), stalled=1.5).model_dump_json().replace("1.5", "NaN"), "stalled_seconds"),
        (cycle().model_dump_json()[:300], "cut short"),
        ('{"version": 1, "captures": []}', "no capture"),
    ],
    ids=["newer", "wrong value", "no number", "cut early", "empty"],
)
def test_a_bundle_that_cannot_be_read_says_why(text, message):
    with pytest.raises(StagewatchError, match=message):
        report_on(text)
