"""What simulated jobs are reported, and what is said of them."""

import json

import numpy as np
import pytest

from stagewatch.diagnosis.evidence import Frame
from stagewatch.report.html import render_html
from stagewatch.report.markdown import render_markdown
from stagewatch.report.outline import splits
from stagewatch.slowness.activities import Activities
from stagewatch.slowness.evidence import GpuLoad, Profiles, Span
from stagewatch.slowness.inquiry import Schedule, advance, report_on
from stagewatch.slowness.trace import perfetto_trace
from tests.slowness.simulation import MAIN, STACKS, TORCH, simulate, simulate_pipeline


def reports_of(*profiles):
    schedule, kept, reports = Schedule(), Profiles(), []
    for profile in profiles:
        schedule, kept, _, slowdown = advance(schedule, kept, profile, schedule.pause)
        reports += slowdown[:1] if slowdown else ()
    return reports


def repeated(times=6, **job):
    return [simulate(seed=seed, **job) for seed in range(times)]


def ranks(parties):
    return [party.rank for party in parties]


def in_turns(seconds):
    return lambda rank, step: seconds * (step % 4 == rank)


@pytest.mark.parametrize(
    ("late", "where", "cause", "culprits", "lost"),
    [
        ({2: 0.04}, "code", "slow_code", [2], 0.16),
        ({2: 0.3}, "data", "data_stall", [2], 0.59),
        ({0: 0.1}, "saving", "io_stall", [0], 0.32),
        ({1: 0.1, 3: 0.1}, "model", "slow_code", [1, 3], 0.32),
        ({3: 0.1}, "collection", "garbage_collection", [3], 0.32),
        ({3: 0.2}, "queue", "slow_device", [3], 0.49),
        (lambda rank, step: 1.0 * (rank == 1 and step % 10 == 3), "code", "slow_code", [1], 0.32),
        (in_turns(0.05), "collection", "garbage_collection", [0, 1, 2, 3], 0.19),
        (in_turns(0.1), "data", "data_stall", [0, 1, 2, 3], 0.32),
        (in_turns(0.2), "model", "slow_code", [0, 1, 2, 3], 0.49),
    ],
)
def test_a_slow_job_is_reported_once_with_its_cost(late, where, cause, culprits, lost):
    [report] = reports_of(*repeated(late=late, where=where))
    assert (report.trigger, report.status, report.cause) == ("slowdown", "suspected", cause)
    assert ranks(report.culprits) == culprits
    assert ranks(report.victims) == sorted({0, 1, 2, 3} - set(culprits))
    assert report.lost_share == pytest.approx(lost, abs=0.05)


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"noise": 0.4},
        {"late": {2: 0.015}},
        {"late": lambda rank, step: 0.3 * (rank == 0 and step % 12 == 5), "where": "saving"},
        {"late": {1: 0.04}, "where": "queue"},
        {"late": in_turns(0.15), "where": "queue"},
        {"size": 1},
        {"size": 2, "noise": 0.3},
    ],
)
def test_an_even_job_is_not_reported(job):
    assert reports_of(*repeated(**job)) == []


@pytest.mark.parametrize("savers", [[0], [0, 1, 2, 3]])
def test_a_long_save_is_no_slowdown_even_in_two_profiles_running(savers):
    paused = repeated(2, late=lambda rank, step: 4 * (rank in savers and step == 9), where="saving")
    assert reports_of(simulate(), *paused, *repeated()) == []
    assert report_on(paused[0]).culprits == []


def test_the_cost_of_a_slowdown_that_begins_in_a_profile_is_that_of_the_later_ones():
    beginning = simulate(late=lambda rank, step: 0.3 * (rank == 2 and step > 32))
    [report] = reports_of(simulate(), beginning, *repeated(late={2: 0.3}))
    assert report.lost_share == pytest.approx(0.59, abs=0.03)


def test_a_rank_is_reported_again_only_after_it_has_been_well_for_long():
    slow, other = repeated(3, late={2: 0.1}), repeated(3, late={1: 0.1})
    found = reports_of(*slow, simulate(), *slow, *other, *repeated(), *slow)
    assert [ranks(report.culprits) for report in found] == [[2], [1], [2]]


def everyone(seconds):
    return dict.fromkeys(range(4), seconds)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({}, {"late": everyone(0.1), "where": "data"}, "data_stall"),
        ({}, {"late": everyone(0.1), "where": "code"}, "slow_code"),
        ({"transfer": 0.09}, {"late": everyone(0.1), "where": "data"}, "data_stall"),
        ({}, {"transfer": 0.11}, "slow_link"),
        (
            {"step_seconds": 0.2, "step_work": 5},
            {"step": 0.3, "step_seconds": 0.3, "step_work": 5},
            "slow_device",
        ),
        ({}, {"step": 0.5}, None),
        (
            {"step_seconds": 0.2, "step_work": 5},
            {"step": 0.5, "step_seconds": 0.5, "step_work": 6},
            None,
        ),
        (
            {"late": everyone(0.1), "where": "data"},
            {"step": 0.4, "late": everyone(0.2), "where": "data"},
            None,
        ),
        ({}, {"transfer": 0.11, "queued": 5}, None),
    ],
)
def test_a_job_that_has_become_slower_is_reported_unless_it_may_have_more_to_do(
    before, after, cause
):
    found = reports_of(simulate(**before), *repeated(**after))
    assert [report.cause for report in found] == [cause] * bool(cause)
    assert all(report.lost_share == pytest.approx(0.32, abs=0.05) for report in found)


def test_a_slow_gpu_is_told_with_its_clock_and_its_other_users():
    profiles = repeated(late={1: 0.1}, where="model", on_device=True)
    for profile in profiles:
        gpus = profile.nodes[0].gpus = [
            GpuLoad(index=n, ranks=[n], clock_mhz=1980, throttled=["its power limit"])
            for n in range(4)
        ]
        gpus[1].clock_mhz, gpus[1].throttled, gpus[1].other_pids = 1200, ["overheating"], [77]
    [report] = reports_of(*profiles)
    assert (report.cause, ranks(report.culprits)) == ("slow_device", [1])
    for mention in ("1,200 MHz", "1,980", "overheating", "pid 77"):
        assert mention in report.summary


def test_a_job_with_long_steps_is_profiled_for_longer():
    step = advance(Schedule(), Profiles(), simulate(step=6, late={2: 3}), 0)
    assert step.schedule.due(60, pace=1) >= 20
    assert "profile for longer" in step.overview.summary


def test_profiles_become_rare_until_the_pace_drops():
    schedule = Schedule()
    assert schedule.due(0, pace=None) is None
    for profile in repeated(10):
        schedule = advance(schedule, Profiles(), profile, schedule.pause).schedule
    assert schedule.due(1000, pace=0.97) is None
    assert schedule.due(30, pace=0.8) == 10


def test_a_job_that_suddenly_crawls_is_soon_profiled_for_longer():
    schedule = Schedule(pause=1800)
    schedule = advance(schedule, Profiles(), simulate(late={2: 5}), 600).schedule
    assert schedule.due(10, pace=0.1) == 20


@pytest.mark.parametrize(("job", "share"), [({"size": 1}, 0.03), ({"step": 1000}, 0.2)])
def test_a_job_whose_ranks_cannot_be_compared_is_not_profiled_all_the_time(job, share):
    schedule = Schedule()
    for profile in repeated(12, **job):
        schedule = advance(schedule, Profiles(), profile, schedule.pause).schedule
    assert schedule.due(schedule.pause, pace=1) < share * schedule.pause


@pytest.mark.parametrize("shape", [(4, 16, 0.3), (8, 16, 0.22), (16, 32, 0.15)])
def test_the_bubble_of_a_step_that_outlasts_the_profile_is_no_slow_stage(shape):
    for start in range(20):
        assert report_on(simulate_pipeline(*shape, start, 10)).culprits == []
    [report] = reports_of(*(simulate_pipeline(*shape, n * 81, 80, slow=1) for n in range(4)))
    assert (report.cause, ranks(report.culprits)) == ("unbalanced_stages", [1])


@pytest.mark.parametrize("size", [16, 64])
def test_a_quick_loader_is_not_blamed_for_uneven_work_in_the_model(size):
    profiles = repeated(3, size=size, noise=0.7)
    for rank in (rank for p in profiles for node in p.nodes for rank in node.ranks):
        rank.stacks[list(STACKS).index("data")] = 0.03 * rank.seconds
    [report] = reports_of(*profiles)
    assert (report.cause, report.culprits[0].source) == ("slow_code", "loss = model(batch)")


def test_a_loader_that_holds_up_one_of_many_ranks_in_each_step_is_blamed():
    late = lambda rank, step: 0.1 * (step % 32 == rank)  # noqa: E731
    [report] = reports_of(*repeated(3, size=32, late=late, where="data"))
    assert report.cause == "data_stall"


@pytest.mark.parametrize(
    ("stack", "kind"),
    [
        ("forward torch/nn/modules/module.py:_call_impl get_batch_loss", "model"),
        ("torch/autograd/__init__.py:backward train_with_loader", "model"),
        ("forward torch/nn/modules/module.py:_call_impl mlflow/utils/safety.py:patched", "model"),
        ("augment train_and_save", "code"),
        ("tokenize tqdm/std.py:__iter__", "code"),
        ("tqdm/std.py:refresh tqdm/std.py:__iter__", "logging"),
        ("torch/nn/modules/module.py:state_dict maybe_save", "saving"),
        ("read_shard forward torch/nn/modules/module.py:_call_impl", "data"),
        (
            "torchvision/transforms/v2.py:forward torch/nn/modules/module.py:_call_impl get_batch",
            "data",
        ),
    ],
)
def test_an_outer_name_does_not_decide_what_the_model_does(stack, kind):
    frames = [
        Frame(function, TORCH.removesuffix("torch") + file if file else "/job/train.py", 1)
        for file, _, function in (frame.rpartition(":") for frame in stack.split())
    ]
    assert Activities().of([*frames, MAIN], on_device=False).kind == kind


def test_a_large_job_has_its_culprit_in_a_row_of_its_own():
    report = report_on(simulate(64, late={41: 0.1}, where="data"))
    rows = splits(report)
    assert rows[0][0] == "rank 41"
    assert len(rows) <= 16
    assert np.allclose(rows[0][1], [0.645, 0.03, 0, 0.32, 0], atol=0.02)
    assert np.allclose(rows[1][1], [0.645, 0.03, 0.32, 0, 0], atol=0.02)
    assert "| rank 41 |" in render_markdown(report)
    assert "Data loading slows the job" in render_html(report)


def test_the_trace_has_one_step_of_all_nodes_on_one_clock():
    profile = simulate(16)
    for node, skew, steps in zip(profile.nodes, (0, 3), ((6, 7), (7, 8)), strict=True):
        for rank in node.ranks:
            rank.beats = [beat._replace(left=beat.left + skew) for beat in rank.beats]
            rank.spans = [Span(f"forward {n}", n + skew, n + skew + 0.5, False, n) for n in steps]
    slices = [e for e in json.loads(perfetto_trace(profile))["traceEvents"] if e["ph"] == "X"]
    assert len({event["tid"] for event in slices}) == 16
    assert {(e["name"], e["ts"], e["dur"]) for e in slices} == {("forward 7", 0, 500_000)}


def test_without_timing_only_a_rank_that_leaves_its_gpu_idle_is_late():
    untimed = {"on_device": True, "untimed": True}
    assert reports_of(*repeated(late={1: 0.1}, where="model", **untimed)) == []
    (report,) = reports_of(*repeated(late={1: 0.1}, where="data", **untimed))
    assert (report.cause, [party.rank for party in report.culprits]) == ("data_stall", [1])
    assert "TORCH_NCCL_ENABLE_TIMING=1" in " ".join(report.notes)


@pytest.mark.parametrize(("untimed", "causes"), [(False, ["slow_link"]), (True, [])])
def test_without_timing_longer_open_calls_are_not_blamed_on_a_link(untimed, causes):
    device = {"on_device": True, "untimed": untimed}
    reports = reports_of(*repeated(**device), *repeated(transfer=0.2, **device))
    assert [report.cause for report in reports] == causes
