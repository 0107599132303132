import pytest

from tests.e2e.chaos import FAULTS, RESTARTS, run_chaos


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("paced")
def test_a_run_comes_through_every_kind_of_fault_unchanged(tmp_path):
    result = run_chaos(tmp_path, faults=len(FAULTS), seed=1)
    assert list(result.losses) == list(range(1, result.steps + 1))
    assert result.losses == result.undisturbed
    assert result.leftovers == []
    restarts = {blow.fault: blow.restarts for blow in result.blows}
    assert restarts == RESTARTS
