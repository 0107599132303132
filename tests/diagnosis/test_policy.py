"""When a stall is confirmed, and when the next capture is due."""

import pytest

from stagewatch.diagnosis.evidence import Frame
from stagewatch.diagnosis.policy import LONGEST_BACKOFF, SOONEST, TRAINER_CEILING, recovered, review
from tests.diagnosis.scenes import HALTS, call, in_call, job, on_line, rank

KILL_AFTER = 600


def slow_rank(stalled, waited=None, **more):
    return job(rank(call("barrier", age=waited or stalled)), rank(**more), stalled=stalled)


def silence(stalled, **more):
    return job(rank(), rank(), stalled=stalled, **more)


def watch(bundle_at, until=5000, spare_working=False, now=5.0):
    """Captures as the policy asks. Gives the time of the confirmation, and the captures' count."""
    report, captures = None, 0
    while now < until:
        verdict = review(bundle_at(now), report, KILL_AFTER, spare_working)
        report, captures = verdict.report, captures + 1
        if report.status == "confirmed":
            return now, captures
        assert SOONEST <= verdict.next_capture_in <= LONGEST_BACKOFF
        now += verdict.next_capture_in
    return None, captures


def test_a_deadlock_is_confirmed_by_a_second_capture_a_second_later():
    def deadlock(now):
        ranks = rank(call("recv", peer=1)), rank(call("recv", peer=0))
        return job(*ranks, stalled=now, captures=1 if now == 5 else 2)

    assert watch(deadlock) == (5 + SOONEST, 2)


def test_a_slow_rank_is_confirmed_at_kill_after_with_few_captures():
    confirmed_at, captures = watch(slow_rank)
    assert confirmed_at == pytest.approx(KILL_AFTER, abs=SOONEST)
    assert captures < 20


@pytest.mark.parametrize("package", ["lightning/pytorch", "pytorch_lightning"])
def test_lightning_may_prepare_its_data_for_any_time(package):
    file = f"/env/lib/python3.12/site-packages/{package}/trainer/connectors/data_connector.py"
    outer = [Frame(function="prepare_data", file=file, line=100)]

    def preparing(now):
        waiting = rank(call("barrier", age=now), frames=in_call("barrier") + outer)
        return job(waiting, rank(frames=HALTS["sleep"]() + outer), stalled=now)

    assert watch(preparing, until=2 * KILL_AFTER)[0] is None


def test_a_script_that_computes_in_silence_is_never_confirmed():
    assert watch(silence)[0] is None


def test_the_clock_always_runs_in_the_built_in_trainer():
    confirmed_at, _ = watch(lambda now: silence(now, builtin_trainer=True))
    assert confirmed_at == pytest.approx(KILL_AFTER, abs=SOONEST)


def test_the_clock_starts_when_a_rank_begins_to_wait():
    confirmed_at, _ = watch(lambda now: silence(now) if now <= 1000 else slow_rank(now, now - 1000))
    assert confirmed_at == pytest.approx(1000 + KILL_AFTER, abs=SOONEST)


@pytest.mark.parametrize("code", [0, None])
def test_ranks_that_finished_do_not_start_the_clock_for_one_that_still_saves(code):
    def last_one_saving(now):
        finished = rank(state="exited", joined="left")
        finished.process.exit_code = code
        return job(rank(), finished, rank(joined="left"), stalled=now)

    assert watch(last_one_saving)[0] is None


def test_a_phases_patience_outlasts_kill_after():
    confirmed_at, _ = watch(lambda now: slow_rank(now, phase="eval", patience_left=1800 - now))
    assert confirmed_at == pytest.approx(1800, abs=SOONEST)


def test_patience_does_not_cover_a_frozen_rank():
    frozen = {"state": "stopped", "phase": "eval", "patience_left": 1800}
    confirmed_at, _ = watch(lambda now: slow_rank(now, **frozen))
    assert confirmed_at == pytest.approx(KILL_AFTER, abs=SOONEST)


def works_until(end, trainer=False, **more):
    def bundle_at(now):
        bundle = slow_rank(now, **more).model_copy(update={"builtin_trainer": trainer})
        bundle.captures[-1].nodes[0].ranks[1].process.seconds_since_work = max(0, now - end)
        return bundle

    return bundle_at


@pytest.mark.parametrize(
    ("bundle_at", "spare_working", "ended_at"),
    [
        pytest.param(works_until(1e9), True, None, id="a script is left to its own timeout"),
        pytest.param(works_until(660), True, 660 + KILL_AFTER, id="it hangs after its work"),
        pytest.param(slow_rank, True, KILL_AFTER, id="it never worked"),
        pytest.param(works_until(1e9), False, KILL_AFTER, id="the user has set kill_after"),
        pytest.param(works_until(1e9, state="stopped"), True, KILL_AFTER, id="it is frozen"),
        pytest.param(works_until(1e9, trainer=True), True, TRAINER_CEILING, id="the trainer"),
    ],
)
def test_kill_after_counts_from_the_last_visible_work(bundle_at, spare_working, ended_at):
    confirmed_at, _ = watch(bundle_at, TRAINER_CEILING + 99, spare_working)
    assert confirmed_at == (ended_at and pytest.approx(ended_at + 30, abs=30))


def test_a_late_first_capture_leaves_time_to_see_work():
    """As when a phase's patience runs out, or the job has had long pauses before."""
    assert watch(slow_rank, spare_working=True, now=1800)[0] > 1800 + 0.8 * KILL_AFTER


def test_a_rank_that_works_is_reported_as_slow_and_not_as_spinning():
    bundle = works_until(1e9, frames=on_line("ids += encode(line)"), active=True)(30)
    report = review(bundle, None, KILL_AFTER, spare_working=True).report
    assert (report.status, report.cause) == ("suspected", "slow_code")
    assert report.notes[0].startswith("Rank 1 wrote, read or printed something new")


@pytest.mark.parametrize("ranks", [[rank(call("barrier"))], [rank(call("barrier")), rank()]])
def test_a_job_with_ranks_that_nobody_sees_is_not_ended(ranks):
    def half_seen(now):
        return job(*ranks, stalled=now, groups={"0": range(4)}, world_size=4)

    assert watch(half_seen)[0] is None
    assert "no evidence of ranks" in review(half_seen(9), None, KILL_AFTER).report.notes[0]


def test_a_new_stall_does_not_inherit_the_clock():
    earlier = review(slow_rank(590), None, KILL_AFTER).report
    assert review(slow_rank(20), earlier, KILL_AFTER).report.held_up_seconds == 20
    assert review(slow_rank(595, 10), recovered(earlier), KILL_AFTER).report.held_up_seconds == 10


def test_a_recovered_report_keeps_its_verdict():
    report = recovered(review(slow_rank(30), None, KILL_AFTER).report)
    assert (report.status, report.cause, report.holding_up) == ("recovered", "slow_code", False)


def test_a_dump_of_a_healthy_trainer_is_never_confirmed():
    assert review(silence(None, builtin_trainer=True), None, 0).report.status != "confirmed"


@pytest.mark.parametrize(
    ("source", "is_torchs"),
    [
        ("shard = obstore.get(bucket, key)", False),
        ("rows = self.feature_store.get(ids)", False),
        ("restore_future.wait()", False),
        ("score = self._store.get(key)", True),
        ("_get_default_store().wait(keys)", True),
        ('my_store.wait(["ready"])', True),
    ],
)
def test_only_a_wait_on_torchs_store_runs_the_clock(source, is_torchs):
    def all_on_it(now):
        return job(rank(frames=on_line(source)), rank(frames=on_line(source)), stalled=now)

    assert (watch(all_on_it)[0] is not None) == is_torchs
