"""Call sites are told apart by every frame out to the user's code, and described once."""

import _thread
import queue

from stagewatch.worker.probe.sites import OWN_FRAMES, Sites


def hook(sites, depth=OWN_FRAMES):
    return sites.here() if depth == 1 else hook(sites, depth - 1)


def noting():
    notes = []
    return notes, Sites(lambda kind, frames: notes.append(frames) or len(notes) - 1)


def test_a_helper_called_from_two_lines_has_two_sites():
    notes, sites = noting()

    def helper():
        return hook(sites)

    numbers = []
    for _ in range(3):
        numbers.append(helper())
        numbers.append(helper())
    assert numbers == [0, 1] * 3
    assert [frames[0][0] for frames in notes] == ["helper"] * 2
    assert notes[0][1][2] + 1 == notes[1][1][2]


def test_a_thread_with_no_python_caller_has_an_empty_site():
    notes, sites = noting()
    numbers = queue.SimpleQueue()

    def outermost():
        numbers.put([hook(sites, OWN_FRAMES - 1), hook(sites, OWN_FRAMES - 1)])

    _thread.start_new_thread(outermost, ())
    assert numbers.get(timeout=60) == [0, 0]
    assert notes == [[]]
