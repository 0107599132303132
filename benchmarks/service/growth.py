"""The same work on a fresh server, at one size and at ten times that."""

from itertools import islice

from rich.table import Table

from tests.service.dashboard.pretend import PATIENT_SERVER, PretendRun, trainer_spec

from .measuring import fresh_server, loss, peak_megabytes, seconds

RUNS, STEPS, LINES = 300, 100_000, 50_000
BATCH = 1000


def measure() -> Table:
    sizes = [f"{RUNS * n:,} runs, {STEPS * n:,} steps, {LINES * n:,} lines" for n in (1, 10)]
    table = Table("", *sizes, "Ratio")
    small, large = _figures(1), _figures(10)
    for name in small:
        table.add_row(
            name, *(f"{x:.3g}" for x in (small[name], large[name], large[name] / small[name]))
        )
    return table


def _figures(scale: int) -> dict[str, float]:
    with fresh_server(**PATIENT_SERVER) as cluster:
        client = cluster.client
        run = PretendRun(client, trainer_spec("long", steps=STEPS * scale))

        def submit() -> None:
            for number in range(RUNS * scale):
                client.submit(trainer_spec(f"run-{number}"))

        def train() -> None:
            for first in range(1, STEPS * scale, BATCH):
                run.train(range(first, first + BATCH), {"loss": loss})

        def log() -> None:
            for first in range(1, LINES * scale, BATCH):
                run.log(0, *(f"step {n}  loss {loss(n)}" for n in range(first, first + BATCH)))

        writes = {"Storing the steps": train, "Storing the lines": log, "Queueing the runs": submit}
        reads = {
            "The first 50 runs": lambda: list(islice(client.runs(), 50)),
            "A 1,000-point chart": lambda: client.metrics(run.id, "loss", max_points=1000),
            "The last 100 lines": lambda: list(client.logs(run.id, tail=100)),
            "Searching all lines": lambda: list(client.logs(run.id, search="error")),
            "A heartbeat": run.pulse,
        }
        figures = {f"{name}, s": seconds(write) for name, write in writes.items()}
        figures |= {f"{name}, ms": seconds(read, 9) * 1e3 for name, read in reads.items()}
        return figures | {"The server's peak memory, MB": peak_megabytes(cluster)}
