"""Reading a probe's files while its rank writes them."""

import io
import os
from pathlib import Path
from unittest.mock import patch

from stagewatch.worker.probe import layout
from stagewatch.worker.watchdog.probed import Probed


class GrowsAtItsEnd(io.FileIO):
    """The rank writes the rest of its line just after the reader has met the file's end."""

    rest = b' "name": "second"}\n'

    def readinto(self, buffer):
        if not (count := super().readinto(buffer)):
            self.grow()
        return count

    def readall(self):
        data = super().readall()
        self.grow()
        return data

    def grow(self):
        with open(self.name, "ab") as file:
            file.write(self.rest)
        self.rest = b""


def test_a_note_that_is_finished_during_a_read_waits_for_the_next(tmp_path):
    (ring := tmp_path / f"{os.getpid()}.ring").write_bytes(bytes(layout.FILE_SIZE))
    probed = Probed(ring)
    probed.file("notes").write_bytes(b'{"kind": "group", "name": "first"}\n{"kind": "group",')

    with patch.object(Path, "open", lambda path, _mode: io.BufferedReader(GrowsAtItsEnd(path))):
        assert [note["name"] for note in probed.notes("group")] == ["first"]

    assert [note["name"] for note in probed.notes("group")] == ["first", "second"]
