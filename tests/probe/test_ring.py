"""What the ring's writer leaves for its reader."""

import gc
import os
import sys
import time

import pytest

from stagewatch.worker.probe import layout
from stagewatch.worker.probe.ring import Ring
from stagewatch.worker.watchdog.probed import Probed

ANY = -1


@pytest.fixture
def ring(tmp_path):
    return Ring(str(tmp_path / f"{os.getpid()}.ring"), 3, 8)


@pytest.fixture
def reader(ring, tmp_path):
    return Probed(tmp_path / f"{os.getpid()}.ring")


def begin(ring, group=0, op=ANY, peer=ANY, tag=0, thread=None, numel=4):
    channel = (group, op, peer, tag)
    return ring.begin(channel, 0, peer, (numel, numel, 0), 0, thread or os.getpid(), 0)


def test_calls_that_matter_survive_any_number_of_later_ones(ring, reader):
    ring.finish(begin(ring, group=1))
    early_receive = begin(ring, op=1, peer=2, tag=7)
    ring.release(early_receive)
    begin(ring, group=2, thread=1)
    for tag in range(1, 2 * layout.RING_SLOTS):
        ring.finish(begin(ring, op=2, peer=1, tag=tag))

    oldest = [(record.number, record.state) for record in reader.records()[:3]]
    assert oldest == [(0, layout.DONE), (1, layout.ISSUED), (2, layout.BLOCKED)]
    assert len(reader.records()) == layout.RING_SLOTS + 3
    ring.finish(early_receive)
    assert reader.records()[1].state == layout.DONE


def test_the_latest_splits_are_kept_whole_as_their_ring_turns(ring, reader):
    def splits(seq):
        members = 2 + seq % 63
        return list(range(seq, seq + members)), [-seq] * members

    for seq in range(1, 2001):
        ring.splits.add(seq % 2, seq, splits(seq))
    ring.splits.add(0, 2001, ([1] * 2048, [1] * 2048))
    kept = reader.splits()
    assert 400 < len(kept) < 500
    assert kept == {(seq % 2, seq): splits(seq) for seq in range(2001 - len(kept), 2001)}


def test_finishing_an_overwritten_call_changes_no_other(ring, reader):
    forgotten = begin(ring)
    ring.release(forgotten)
    for _ in range(layout.RING_SLOTS):
        ring.release(begin(ring))
    ring.finish(forgotten)
    assert {record.state for record in reader.records()} == {layout.ISSUED}


def test_small_calls_of_other_threads_are_only_chatter(ring):
    start = ring.get("progress")
    ring.finish(begin(ring, thread=1))
    assert ring.get("progress") == start < ring.get("chatter")
    ring.finish(begin(ring, thread=1, numel=10**6))
    assert ring.get("progress") > start


def test_the_latest_output_is_kept(ring, reader):
    assert reader.output() == []
    for step in range(5000):
        ring.add_output(f"step {step} é\n")
    ring.add_output("\r10%\r20%")
    assert reader.output()[-3:] == ["step 4998 é", "step 4999 é", "20%"]


def test_a_new_tag_for_every_message_takes_no_more_and_more_memory(ring, reader):
    def held_after(tags):
        for tag in tags:
            ring.finish(begin(ring, op=1, peer=2, tag=tag))
        return sys.getallocatedblocks()

    before = held_after(range(20_000))
    assert held_after(range(20_000, 40_000)) - before < 2000
    for _ in range(2):
        ring.finish(begin(ring, op=1, peer=2, tag=7))
    assert [(r.tag, r.seq) for r in reader.records()[-3:]] == [(39_999, 9), (7, 2), (7, 3)]


def test_collections_are_timed_in_their_own_ring_however_many_there_are(ring, reader):
    ring.splits.add(0, 1, ([1, 2], [3, 4]))
    for _ in range(layout.COLLECTION_SLOTS + 10):
        gc.collect(0)
    before = time.monotonic()
    gc.collect(0)
    assert max(reader.collections())[0] >= before
    assert list(ring.splits.newest_first()) == [((0, 1), ([1, 2], [3, 4]))]
