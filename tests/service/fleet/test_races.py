"""Real server processes on one database, with workers and users that call them all at once."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import sqlalchemy as sa

from stagewatch.service.store import tables
from stagewatch.service.store.database import Database
from tests.service.harness import script_spec
from tests.support.cluster import TOKEN, Cluster
from tests.support.waiting import wait_for

RUNS, WORKERS, SLOTS = 24, 4, 3


class RacingWorker:
    """Takes every lease that it is offered, holds it for a heartbeat, and completes it."""

    def __init__(self, name, post):
        self.post, self.leases, self.holding = post, [], {}
        details = {"host": name, "address": name, "checkpoint_root": "/c", "version": "0"}
        self.id = post("/v1/workers", name=name, incarnation="1", slots=SLOTS, **details)["id"]

    def beat(self):
        pulses = [{"attempt_id": attempt, "master_port": 1} for attempt in self.holding]
        orders = self.post(f"/v1/workers/{self.id}/heartbeat", incarnation="1", attempts=pulses)
        finishing = list(self.holding)
        for assignment in orders["assignments"]:
            if lease := assignment["lease"]:
                taken = {slot for held in self.holding.values() for slot in held["slots"]}
                assert not taken & set(lease["slots"])
                self.holding[assignment["attempt_id"]] = lease
                self.leases.append(lease)
        records = [{"type": "outcome", "result": "completed"}, {"type": "ended", "exit_code": 0}]
        for attempt in finishing:
            self.post(
                f"/v1/workers/{self.id}/records", attempt_id=attempt, first=0, records=records
            )
            del self.holding[attempt]


@pytest.mark.slow
def test_racing_servers_and_workers_lease_no_slot_and_no_run_twice(tmp_path, database_url):
    servers = [
        Cluster(tmp_path / name, database_url=database_url, worker_timeout=600) for name in "ab"
    ]
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        # They also race to migrate the empty database.
        list(pool.map(stack.enter_context, servers))
        http = stack.enter_context(
            httpx.Client(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
        )

        def post(path, headers=None, **body):
            response = http.post(random.choice(servers).url + path, json=body, headers=headers)
            assert response.is_success, response.text
            return response.json()

        def submit(number):
            spec = script_spec(nodes=1 + number % 2, ranks=1 + number % SLOTS)
            return post("/v1/runs", {"Idempotency-Key": str(number)}, **spec)["id"]

        workers = [RacingWorker(f"w{number}", post) for number in range(WORKERS)]
        ids = set(pool.map(submit, sorted([*range(RUNS)] * 2)))
        assert len(ids) == RUNS

        def all_succeeded():
            list(pool.map(RacingWorker.beat, workers))
            return http.get(f"{servers[0].url}/v1/run-counts").json() == {"succeeded": RUNS}

        wait_for(all_succeeded, "the runs")
    leases = [lease for worker in workers for lease in worker.leases]
    assert set(Counter((lease["run_id"], lease["node_rank"]) for lease in leases).values()) == {1}
    assert {lease["run_id"] for lease in leases} == ids


def test_readers_are_served_while_a_worker_waits_for_the_write_lock(tmp_path):
    with Cluster(tmp_path) as cluster, ThreadPoolExecutor(1) as pool:
        other = Database(f"sqlite:///{cluster.home}/stagewatch.db")

        def post(path, **body):
            return cluster.client.request("POST", path, body)

        with other.write():
            joining = pool.submit(RacingWorker, "w", post)
            assert [cluster.client.workers() for _ in range(20)] == [[]] * 20
            assert not joining.done()
        other.close()
        assert joining.result().id == cluster.client.workers()[0].id


@pytest.mark.parametrize("table", [tables.attempts, tables.slot_claims])
def test_the_database_itself_refuses_a_second_live_attempt_or_claim(api, table):
    api.worker()
    api.start(script_spec())
    with api.service.db.read() as tx:
        row = tx.one(table.select())._asdict()
    copy = row | {"id": "second", "number": 2} if table is tables.attempts else row
    with pytest.raises(sa.exc.IntegrityError), api.service.db.write() as tx:
        tx.insert(table, **copy)
