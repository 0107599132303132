"""The trainer's speed and memory: `python -m benchmarks.trainer {pipeline,curriculum,gpu}`."""

import math
import tempfile
from pathlib import Path
from statistics import median

import typer
from rich.console import Console
from rich.table import Table

from stagewatch.config.architecture import architecture, parameter_count
from stagewatch.config.load import merge, parse_overrides
from stagewatch.protocol.job import TRAINER_MODULE
from tests.engine.harness import torchrun, trainer_spec, write_corpus
from tests.support.waiting import wait_for

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

WARM_UP_STEPS = 2
PEER = "DeepSpeed PipelineEngine"
H100_TFLOPS = 989.4
"""Dense bf16, by NVIDIA's data sheet for the SXM card."""


def measure(settings, enough, module=TRAINER_MODULE):
    """Train on Python's own documentation until `enough(run)`, and return the metrics by name."""
    with tempfile.TemporaryDirectory() as folder:
        endless = {
            "data": {"path": str(write_corpus(folder, characters=None))},
            "stop": {"steps": 100_000},
            "checkpoint": {"every": 100_000},
            "validation": {"every": 0},
        }
        spec = trainer_spec(merge(endless, settings))
        with torchrun(Path(folder) / "run", spec, module) as (launcher, run):
            wait_for(lambda: launcher.poll() or enough(run), "steps", timeout=3600, interval=1)
            assert launcher.poll() is None, run.log
        names = ("loss", "val_loss", "step_seconds", "tokens", "tokens_per_second", "memory_bytes")
        return spec, {name: run.series(name) for name in names}


def measure_steps(settings, steps, module=TRAINER_MODULE):
    """The spec, and the median tokens/s, peak memory and last loss after the warm-up."""
    last = WARM_UP_STEPS + steps
    spec, series = measure(settings, lambda run: last in run.series("loss"), module)
    speed = median(series["tokens_per_second"][n + 1] for n in range(WARM_UP_STEPS, last))
    return spec, speed, series["memory_bytes"][last], series["loss"][last]


def show(columns, rows):
    table = Table(*columns)
    for row in rows:
        table.add_row(*row)
    Console(width=120).print(table)


@app.command()
def pipeline(runs: int = 3, steps: int = 5, hidden: int = 256, microbatches: int = 4):
    """Each schedule beside DeepSpeed's PipelineEngine, on two ranks, in alternating runs."""
    base = {
        "model": {"layers": 8, "hidden": hidden, "heads": 4, "seq_len": 128},
        "batch": {"micro": 4, "global": 4 * microbatches},
        "parallel": {"pipeline": 2},
        "precision": "fp32",
    }
    entrants = {
        PEER: ({}, "benchmarks.trainer_peer"),
        "1f1b": ({}, TRAINER_MODULE),
        "interleaved": ({"schedule": "interleaved"}, TRAINER_MODULE),
        "zero_bubble": ({"schedule": "zero_bubble"}, TRAINER_MODULE),
        "zero_bubble, 2 virtual": (
            {"schedule": "zero_bubble", "virtual_stages": 2},
            TRAINER_MODULE,
        ),
    }
    results = {name: [] for name in entrants}
    for _ in range(runs):
        for name, (parallel, module) in entrants.items():
            results[name].append(measure_steps(merge(base, {"parallel": parallel}), steps, module))

    _, peer_speeds, peer_memories, _ = zip(*results[PEER], strict=True)
    rows = []
    for name, measured in results.items():
        _, speeds, memories, losses = zip(*measured, strict=True)
        rows.append(
            (
                name,
                f"{median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
                f"{median(speeds) / median(peer_speeds):.2f}x",
                f"{median(memories) / 2**20:.0f}",
                f"{median(memories) / median(peer_memories):.2f}x",
                f"{losses[0]:.5f}",
            )
        )
    show(("Engine", "Tokens/s", "Speed", "Peak MiB", "Memory", "Last loss"), rows)


@app.command()
def curriculum(target: float = 2.2, seeds: int = 2, most_steps: int = 800):
    """Training time until the validation loss is `target`, with and without a curriculum."""
    base = {
        "model": {"layers": 2, "hidden": 64, "heads": 4, "seq_len": 256},
        "batch": {"micro": 8, "global": 8},
        "optimizer": {"lr": 5e-3, "warmup": 20},
        "validation": {"every": 20, "samples": 32},
    }
    growing = {"start": 16, "steps": 200}
    entrants = {
        "none": {},
        "truncate": {"curriculum": growing},
        "reshape": {"curriculum": growing | {"mode": "reshape"}},
    }

    def end(losses):
        ends = (step for step, loss in losses.items() if loss <= target or step >= most_steps)
        return next(ends, None)

    rows = []
    for seed in range(1, seeds + 1):
        for name, settings in entrants.items():
            settings = merge(base, settings | {"seed": seed})
            _, series = measure(settings, lambda run: end(run.series("val_loss")))
            last = end(series["val_loss"])
            seconds = math.fsum(series["step_seconds"][n + 1] for n in range(last))
            loss, tokens = series["val_loss"][last], series["tokens"][last]
            time = f"{seconds:.1f}" if loss <= target else f"over {seconds:.1f}"
            rows.append((name, str(seed), time, str(last), f"{tokens:,.0f}", f"{loss:.3f}"))
    show(("Curriculum", "Seed", "Seconds", "Steps", "Tokens", "Validation loss"), rows)


@app.command()
def gpu(
    variants: list[str] = typer.Argument(None, help="Each is KEY=VALUE[,KEY=VALUE...]"),  # noqa: B008
    steps: int = 5,
    peak_tflops: float = H100_TFLOPS,
):
    """Model FLOPs utilisation of a GPT of 1.3B parameters on one GPU, eager and compiled."""
    base = {
        "model": {"layers": 24, "hidden": 2048, "heads": 16, "seq_len": 2048, "vocab_size": 50304},
        "batch": {"micro": 8, "global": 64},
        "precision": "bf16",
    }
    rows = []
    for variant in variants or ["model.compile=false", "model.compile=true"]:
        settings = merge(base, parse_overrides(variant.split(",")))
        spec, speed, memory, loss = measure_steps(settings, steps)
        arch = architecture(spec.model)
        dense, attention = 6 * parameter_count(arch), 12 * arch.layers * arch.hidden * arch.seq_len
        utilisation = speed / (peak_tflops * 1e12)
        rows.append(
            (
                variant,
                f"{parameter_count(arch) / 1e9:.2f}B",
                f"{speed:,.0f}",
                f"{(dense + attention) * utilisation:.1%}",
                f"{(dense + attention / 2) * utilisation:.1%}",
                f"{memory / 2**30:.2f}",
                f"{loss:.3f}",
            )
        )
    show(("Variant", "Size", "Tokens/s", "MFU", "MFU, causal", "Peak GiB", "Last loss"), rows)


if __name__ == "__main__":
    app()
