import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from tests.service.harness import ADMIN, script_spec, trainer_spec

# A stream of a live run never ends. Webhooks stay in: nothing delivers them in this harness.
ENDLESS = "/v1/runs/{run}/stream"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(api):
    worker = api.worker()
    run = api.start(trainer_spec())
    worker.job.log(range(1, 30), loss=1.0, tokens=2.0)
    worker.job.print("a line")
    worker.job.save(5)
    report_id = run.do("dump")["report_id"]
    api.settle()
    api.post("/v1/configs", script_spec(name="known"))
    api.post("/v1/curricula", {"name": "known", "start": 8, "end": 32, "steps": 9})
    # Generated ids match nothing, so each case is also sent to things that exist.
    existing = {"run": run.id, "name": "known", "report_id": report_id, "step": 5, "rank": 0}
    existing |= {"worker": "w1", "worker_id": worker.id, "attempt_id": worker.job.attempt_id}
    existing |= {"incarnation": "first", "first": worker.job.sent}

    schema = schemathesis.openapi.from_dict(api.get("/openapi.json"))
    schema.app = api.http.app
    operations = [found.ok() for found in schema.exclude(path=ENDLESS).get_all_operations()]
    assert len(operations) > 50
    for operation in sorted(operations, key=_destructive_last):
        _fuzz(operation, existing)


def _destructive_last(operation):
    return operation.method == "delete" or operation.path.endswith(("cancel", "pause", "drain"))


def _fuzz(operation, existing):
    modes = schemathesis.GenerationMode
    cases = hypothesis.strategies.one_of(operation.as_strategy(generation_mode=m) for m in modes)

    @hypothesis.settings(
        max_examples=12,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def check(case):
        options = {"headers": {"Authorization": f"Bearer {ADMIN}"}, "checks": [not_a_server_error]}
        case.call_and_validate(**options)
        for values in (case.path_parameters, case.body):
            if isinstance(values, dict):
                values.update({key: existing[key] for key in values.keys() & existing.keys()})
        case.call_and_validate(**options)

    check()
