import pytest

from stagewatch.diagnosis.evidence import Frame
from stagewatch.diagnosis.frames import is_user

PACKAGES = "/opt/venv/lib/python3.11/site-packages"


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("/app/train.py", True),
        (f"{PACKAGES}/stagewatch/worker/engine/pipeline.py", True),
        (f"{PACKAGES}/stagewatch/script.py", False),
        (f"{PACKAGES}/torch/distributed/distributed_c10d.py", False),
    ],
)
def test_the_jobs_own_code_is_the_users_script_or_the_trainer(file, expected):
    assert is_user(Frame(function="step", file=file)) is expected
