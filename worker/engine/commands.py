"""The commands around a training run: `prepare`, `samples` and `export`."""

import json
import sys
from dataclasses import asdict
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stagewatch.errors import StagewatchError

if TYPE_CHECKING:
    from stagewatch.config.spec import TrainerSpec

    from .data.corpus import Corpus
    from .data.tokenizer import Tokenizer

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the spec file."),
]


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def prepare(
    file: Annotated[Path, typer.Argument(help="A run spec.")], overrides: Overrides = None
) -> None:
    """Fetch, tokenize and check all that a run needs, so that it can start offline.

    The workers must see the same STAGEWATCH_HOME and Hugging Face cache (HF_HOME).
    """
    from .checkpoint.kept_tokenizer import settle
    from .data.listing import describe_sources
    from .targets import trainer_of_file

    trainer = trainer_of_file(file, overrides or [], need_curriculum=False)
    corpus = _open_corpus(trainer, settle(trainer, _warn).tokenizer)
    if trainer.model.pretrained:
        size = sum(path.stat().st_size for path in _fetch_weights(trainer.model.pretrained))
        print(f"{trainer.model.pretrained}: {size / 1e6:,.1f} MB of weights")
    print(*describe_sources(trainer, corpus), sep="\n")
    print("Ready: this run needs no network.")


def samples(
    target: Annotated[str, typer.Argument(metavar="RUN_OR_FILE", help="A run, or a spec file.")],
    step: Annotated[int, typer.Argument(min=1, help="The step, counted from 1.")],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with token ids.")] = False,
) -> None:
    """Print the text that a step trains on, and the `data.skip` range that would leave it out."""
    from .checkpoint.kept_tokenizer import settle
    from .data.listing import list_step
    from .targets import find_origin, find_step

    periods, done = find_step(target, step, overrides or [])
    checkpoints, weights_only = find_origin(target, trainer := periods[-1].trainer)
    trainer, tokenizer, _ = settle(trainer, _warn, checkpoints, weights_only=weights_only)
    listing = list_step(periods, _open_corpus(trainer, tokenizer), done, tokenizer)
    text = json.dumps(asdict(listing)) if as_json else listing.as_text()
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def export(
    run: Annotated[str, typer.Argument(help="A run's id or name, or a checkpoint folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    step: Annotated[int | None, typer.Option(help="Default: the newest checkpoint's.")] = None,
    dtype: Annotated[Dtype, typer.Option(help="The type of the weights.")] = Dtype.float32,
) -> None:
    """Write a checkpoint, with its tokenizer, as a folder that transformers loads."""
    from .huggingface.destination import require_free
    from .targets import find_checkpoint

    require_free(folder)
    checkpoint = find_checkpoint(run, step)
    if not all(find_spec(name) for name in ("torch", "safetensors", "tokenizers")):
        raise StagewatchError("export needs torch: install Stagewatch with its `train` extra")

    import torch

    from .checkpoint.kept_tokenizer import exported_files
    from .checkpoint.reading import read_weights
    from .huggingface.export import write_model

    trainer, weights = read_weights(checkpoint)
    write_model(trainer, weights, exported_files(checkpoint, _warn), folder, getattr(torch, dtype))
    print(f"Exported {checkpoint} to {folder}")


def _warn(kind: str, message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _fetch_weights(name: str) -> list[Path]:
    from rich.console import Console

    from .huggingface.files import weight_files

    label = "Fetching the weights"
    with Console(stderr=True).status(label) as line:
        return weight_files(name, lambda size: line.update(f"{label}: {size / 1e6:,.0f} MB"))


def _open_corpus(trainer: "TrainerSpec", tokenizer: "Tokenizer") -> "Corpus":
    """With a progress bar on the standard error, in which each source counts alike."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    from stagewatch.settings import Settings

    from .data.corpus import open_corpus
    from .data.files import locate

    shares = {locate(path): 0.0 for path in trainer.data_paths}
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    with Progress(label, *Progress.get_default_columns()[1:], console=console) as bar:
        task = bar.add_task("Opening the data", total=len(shares))

        def show(source: Path, share: float | None) -> None:
            shares[source] = share or 0
            bar.update(task, description=source.name, completed=sum(shares.values()))

        corpus = open_corpus(trainer, Settings().make_home() / "cache", show, tokenizer=tokenizer)
    for message in corpus.warnings:
        _warn("data", message)
    return corpus
