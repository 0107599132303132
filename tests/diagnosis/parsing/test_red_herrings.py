"""What stands beside the evidence in real pastes, and must not change who is blamed."""

import json

import pytest

from stagewatch.diagnosis.diagnose import diagnose
from stagewatch.diagnosis.parsing.read import read_evidence
from tests.diagnosis.parsing.test_flight_recorder_dumps import ONE_BEHIND, dump, entry, files
from tests.diagnosis.parsing.test_nccl import dump_signal
from tests.diagnosis.parsing.texts import (
    IN_ALL_REDUCE,
    IN_LOADER,
    STUCK_LOADER,
    prefixed,
    py_spy,
    report_on,
    timeout,
)
from tests.diagnosis.scenes import verdict

RANK_2_SILENT = "".join(map(timeout, (0, 1, 3)))
NOBODY = ("undetermined", [], "unsure")
RETRY = "elm-3:880:912 [1] NCCL INFO socketPollConnect: connect returned Connection refused, "
RETRY += "retrying (1/34) after sleep for 100 msec\n"


def of_files(sources):
    return diagnose(read_evidence(sources))


@pytest.mark.parametrize("name", ["lora_rank16/{}.txt", "sweep-rank-8/{}.txt", "rank4_run_{}.txt"])
def test_a_number_in_the_name_of_a_run_is_no_rank(name):
    sources = [(name.format(i), py_spy(100 + i, each)) for i, each in enumerate(STUCK_LOADER)]
    report = of_files(sources)
    assert (report.cause, [party.pid for party in report.culprits]) == ("data_stall", [102])


@pytest.mark.parametrize(
    "name", ["lora_rank16_trace_{}", "rank16_trace_rank_{}", "rank_{}_step_500.pkl", "rank{}/trace"]
)
def test_names_of_flight_recorder_dumps(name):
    sources = [(name.format(rank), data) for rank, (_, data) in enumerate(files(ONE_BEHIND))]
    assert verdict(of_files(sources)) == ("collective_mismatch", [2], "likely")


@pytest.mark.parametrize(
    "line",
    [
        RETRY,
        "[rank2]: Retrying after ConnectionResetError(104, 'Connection reset by peer')\n",
        "[rank2]: upload failed: [Errno 104] Connection reset by peer\n",
    ],
)
def test_trouble_that_the_job_got_over(line):
    assert verdict(report_on(line + RANK_2_SILENT)) == ("collective_mismatch", [2], "unsure")


def test_retries_alone_are_a_hint_and_their_end_is_a_fault():
    assert verdict(report_on(RETRY)) == ("rendezvous", [], "unsure")
    last = RETRY.replace("INFO", "WARN").partition("retrying")[0] + "exceeded error retry count"
    assert verdict(report_on(RETRY + last)) == ("rendezvous", [], "likely")


@pytest.mark.parametrize(("rank", "signalled"), [(2, (0, 1, 3)), (0, (0, 1, 2, 3))])
def test_the_default_groups_counts_say_nothing_of_a_timeout_in_another(rank, signalled):
    signals = "".join(dump_signal(each, 20) for each in signalled)
    assert verdict(report_on(timeout(rank, local=0) + signals)) == NOBODY


def test_sibling_groups_with_one_number_are_not_compared():
    status = (
        "[rank{}]:[E ProcessGroupNCCL.cpp:1537] [PG 1 Rank {}] Timeout at NCCL work: 812, "
        "last enqueued NCCL work: 812, last completed NCCL work: 811.\n"
    )
    lines = (
        timeout(rank, numel=4096 if rank < 4 else 512, local=rank % 2)
        + status.format(rank, rank % 2)
        for rank in range(6)
    )
    assert verdict(report_on("".join(lines))) == NOBODY


def test_an_error_that_a_rank_caught_does_not_hide_the_rank_that_it_waits_for():
    caught = 'Traceback (most recent call last):\n  File "a.py", line 9, in log\nValueError: x\n'
    stacks = (prefixed(f"[rank{i}]: ", py_spy(100 + i, s)) for i, s in enumerate(STUCK_LOADER))
    report = report_on(prefixed("[rank1]: ", caught), *stacks)
    assert verdict(report) == ("data_stall", [2], "likely")
    assert "ValueError" in report.notes[0]


def test_a_process_of_another_program_is_not_blamed():
    waiting = "".join(py_spy(100 + i, IN_ALL_REDUCE) for i in range(3))
    serving = [("select", "selectors.py", 416), ("<module>", "tensorboard", 8)]
    report = report_on(waiting + py_spy(77, serving, command="python /usr/bin/tensorboard"))
    assert verdict(report) == NOBODY
    assert "Process 77" in report.notes[0]
    for frames in (IN_LOADER, IN_LOADER[:3]):
        report = report_on(waiting + py_spy(77, frames, command="python train.py --seed 3"))
        assert [party.pid for party in report.culprits] == [77]


def test_a_dump_from_an_earlier_moment_does_not_show_that_its_rank_stayed_away():
    now = [*(entry(seq, done=True) for seq in range(2, 9)), entry(9)]
    report = of_files(files([now, now, now[:3], now]))
    assert verdict(report) == NOBODY
    assert "older" in report.advice
    assert verdict(of_files(files([now, now, now[:-1], now])))[1] == [2]


def test_transfers_pair_up_where_only_one_ends_buffer_has_wrapped():
    def end(rank, op, lost):
        calls = [entry(1, op, done=i < 5, numel=64 + i) | {"p2p_seq_id": i} for i in range(6)]
        data = dump(rank, *calls) | {"pg_config": {"0": {"ranks": "[0, 1]"}}}
        return f"trace_{rank}", json.dumps(data | {"entries": data["entries"][lost:]})

    report = of_files([end(0, "send 0->1", lost=0), end(1, "recv 1<-0", lost=3)])
    assert verdict(report) == NOBODY
    assert "match, but do not complete" in report.summary


@pytest.mark.parametrize("heading", ["rank 0:", "Here is a dump."])
def test_a_log_is_read_also_with_a_dump_pasted_below_it(heading):
    log = RANK_2_SILENT + timeout(2, "BROADCAST")
    report = report_on(f"{log}{heading}\n{json.dumps(dump(0))}")
    assert verdict(report)[:2] == ("collective_mismatch", [2])


def test_a_ras_report_that_lists_a_count_of_no_ranks():
    report = report_on(
        "Communicator ranks have different AllReduce operation counts\n"
        "0 ranks have launched up to operation 8\n3 ranks have launched up to operation 9\n"
    )
    assert report.culprits == []
