import pytest

from stagewatch.diagnosis.symptoms import find_symptoms
from stagewatch.protocol.ranks import ChannelEnd, Payload, RankPulse


@pytest.mark.parametrize(
    ("shares", "steady", "stragglers"),
    [
        ([0.7, 0.72, 0.02, 0.69], True, [2]),
        ([0.05, 0.6], True, [0]),
        ([0.1, 0.8, 0.1, 0.8], True, [0, 2]),
        ([0.7, 0.72, 0.02, 0.69], False, []),
        ([0.2, 0.3, 0.35, 0.15], True, []),
        ([0.95, 0.5, 0.95, 0.95], True, []),
    ],
)
def test_a_straggler_is_a_rank_that_alone_does_not_wait(shares, steady, stragglers):
    pulses = [RankPulse(rank=r, waiting_share=s, steady=steady) for r, s in enumerate(shares)]
    assert [notice.data["ranks"][0] for notice in find_symptoms(pulses)] == stragglers


def end(rank, sizes, completed, listed_from=1):
    payloads = [Payload(seq=seq, numel=numel, dtype="float32") for seq, numel in sizes.items()]
    channel = ChannelEnd(
        group="0",
        sender=0,
        receiver=1,
        completed=completed,
        listed_from=listed_from,
        payloads=payloads,
    )
    return RankPulse(rank=rank, channels=[channel])


def test_a_missed_change_of_length_is_a_disagreement():
    (notice,) = find_symptoms([end(0, {1: 32, 9: 16}, 12), end(1, {1: 32}, 10)])
    assert "transfer 9" in notice.message
    assert "rank 0 sent 16 × float32, and rank 1 expected 32 × float32" in notice.message


@pytest.mark.parametrize(
    "receiver", [end(1, {1: 32, 9: 16}, 40), end(1, {1: 32}, 8), end(1, {30: 8}, 40, 10)]
)
def test_ends_that_were_read_at_different_times_agree(receiver):
    assert find_symptoms([end(0, {1: 32, 9: 16}, 12), receiver]) == []
