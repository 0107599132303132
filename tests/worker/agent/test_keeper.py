import subprocess
import sys

import pytest

from stagewatch.worker.agent import keeper
from tests.support.waiting import alive

# A stopped daemon with a session, and an environment, of its own.
LEAVES_A_DAEMON = "(setsid env -i sleep 600 & kill -STOP $!; echo $!); "


@pytest.mark.parametrize("ending", ["exit", "order", "agent dies"])
def test_nothing_outlives_the_job(tmp_path, ending):
    folder = tmp_path / "job"
    folder.mkdir()
    script = LEAVES_A_DAEMON + ("exit 7" if ending == "exit" else "sleep 600")
    command = [sys.executable, "-I", "-S", keeper.__file__, folder, "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        daemon = int(process.stdout.readline())
        if ending == "order":
            process.stdin.write(b"\n")
        if ending != "exit":
            process.stdin.close()
        assert process.wait() == (7 if ending == "exit" else 137)
    assert not alive(daemon)
    assert folder.exists() == (ending != "agent dies")
