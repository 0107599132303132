"""Takes one node's profile. It only reads, so it may run beside the watchdog's other work."""

import contextlib
import random
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from copy import copy
from functools import partial
from pathlib import Path

import psutil

from stagewatch.diagnosis import frames as stack
from stagewatch.diagnosis.evidence import Frame, Process, RankEvidence, Thread, recent_calls
from stagewatch.slowness.evidence import NodeProfile, RankProfile

from ..background import in_background
from ..frames import add_sources, site_frames, user_frame
from ..probed import Probed, whole
from ..stacks import NoStacks
from .gpu_load import sample_gpus
from .recording import Recording
from .stack_samples import Outline, Samples, record_stacks
from .summary import Summary

DEVICE_SAMPLES_PER_SECOND = 20
KEEP_UP_SECONDS = 1.0
BRIEF_SECONDS = 3.0


def take_profile(rings: Sequence[Path], host: str, seconds: float) -> NodeProfile:
    ranks = [Probed(ring) for ring in rings]  # Readers of its own, as it has a thread of its own.
    node, pids = NodeProfile(host=host), {probed.pid: probed.rank for probed in ranks}
    name = f"samples-{secrets.token_hex(4)}"
    sampling = [
        in_background(partial(record_stacks, p.pid, seconds, p.file(name), {*pids} - {p.pid}))
        for p in ranks
    ]
    gpus = in_background(partial(sample_gpus, pids, seconds))
    zero, recordings = time.monotonic(), [Recording(probed) for probed in ranks]
    _follow(recordings, zero + seconds)
    stacks: dict[Outline, int] = {}
    for recording, samples in zip(recordings, sampling, strict=True):
        if recording.probed.alive:
            _add_rank(node, Summary(recording, zero), recording.probed, samples, stacks)
    node.stacks = with_sources(list(stacks))
    with contextlib.suppress(Exception):  # A profile is of use without a sick driver's answer.
        node.gpus = gpus.result(BRIEF_SECONDS)
    return node


def with_sources(outlines: list[Outline]) -> list[list[Frame]]:
    """The source may lie on a file system that is stuck. What is read too late must not reach the
    profile, whose secrets have been masked by then."""
    threads = [Thread(frames=[Frame(*frame) for frame in outline]) for outline in outlines]
    rank = RankEvidence(process=Process(samples=[threads]))
    with contextlib.suppress(TimeoutError):
        in_background(partial(add_sources, [rank])).result(BRIEF_SECONDS)
    return [[copy(frame) for frame in thread.frames] for thread in threads]


def _follow(recordings: list[Recording], end: float) -> None:
    keep_up_at = 0.0
    while (now := time.monotonic()) < end:
        if now >= keep_up_at:
            keep_up_at = now + KEEP_UP_SECONDS
            for recording in recordings:
                recording.keep_up()
        for recording in recordings:
            recording.sample_device()
        # At random, so as not to keep time with the job's steps.
        pause = random.uniform(0.5, 1.5) / DEVICE_SAMPLES_PER_SECOND
        sampled = any(recording.on_device for recording in recordings)
        time.sleep(min(pause if sampled else KEEP_UP_SECONDS, max(0, end - time.monotonic())))
    for recording in recordings:
        recording.finish()
    for recording in recordings:
        recording.probed.refresh()


def _add_rank(
    node: NodeProfile,
    summary: Summary,
    probed: Probed,
    sampling: Future[Samples],
    stacks: dict[Outline, int],
) -> None:
    node.ranks.append(rank := summary.profile())
    for site, count in Counter(call.site for call in summary.calls).items():
        line = user_frame(site_frames(probed, site))
        key = f"{line.file}:{line.line}" if line else ""
        node.calls[key] = node.calls.get(key, 0) + count
    node.elements += sum(max(call.numel_in, 0) for call in summary.calls)
    if summary.is_blind:
        node.notes.append("A GPU's progress could not be sampled, so its waits are unknown.")
    try:
        samples = sampling.result()
    except NoStacks as error:
        node.notes.append(f"There are no stacks, so data and saving count as compute: {error}.")
        return
    if not samples.count:
        return
    most = recent_calls(whole(probed.header.world_size) or 1) // 2
    each = rank.seconds / samples.count
    helpers = {outline: count * each for outline, count in samples.helpers.most_common(most // 2)}
    for into, found in ((rank.stacks, _work(rank, summary, samples)), (rank.helpers, helpers)):
        for outline in sorted(found, key=found.__getitem__, reverse=True)[:most]:
            index = stacks.setdefault(_absolute(outline, probed), len(stacks))
            into[index] = round(found[outline], 4)


def _work(rank: RankProfile, summary: Summary, samples: Samples) -> dict[Outline, float]:
    """The samples tell where the work was, and the ring how much there was."""
    seconds = {o: count * rank.seconds / samples.count for o, count in samples.main.items()}
    if rank.on_device:
        return seconds
    backward = [o for o in seconds if stack.in_backward([Frame(*frame) for frame in o[:1]])]
    in_backward = sum(seconds[outline] for outline in backward)
    for outline in backward:
        seconds[outline] *= max(0, 1 - summary.gradient_seconds / in_backward)
    total = sum(seconds.values())
    return {outline: part * rank.worked / total for outline, part in seconds.items() if part}


def _absolute(outline: Outline, probed: Probed) -> Outline:
    """`python train.py` names its script from the rank's own folder."""
    if probed.process and not all(file.startswith(("/", "<")) for _, file, _ in outline):
        with contextlib.suppress(psutil.Error):
            folder = Path(probed.process.cwd())
            return tuple(
                (n, f if f.startswith("<") else str(folder / f), at) for n, f, at in outline
            )
    return outline
