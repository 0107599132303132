"""Finds, and if need be downloads, the files of a model or tokenizer. Needs no torch."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from stagewatch.config import hub
from stagewatch.errors import StagewatchError

from ..data.tokenizer import BYTES

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_SHARDS = "model-*-of-*.safetensors"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
_POLL_SECONDS = 1


def tokenizer_files(name: str | None) -> dict[str, Path]:
    """Those that the tokenizer has, by the names that transformers looks for."""
    if name is None or name == BYTES:
        return {}
    if Path(name).is_file():
        return {"tokenizer.json": Path(name)}
    folder = Path(name) if Path(name).is_dir() else _download(name, ())
    return {file: folder / file for file in _TOKENIZER_FILES if (folder / file).is_file()}


def weight_files(name: str, on_growth: Callable[[], None] = lambda: None) -> list[Path]:
    """Whole weights in the cache are used without asking the hub."""
    config = hub.fetch(name, "config.json")
    assert config, "the spec is complete"
    folder = config.parent
    if not Path(name).is_dir() and not all(path.is_file() for path in _listed(folder)):
        patterns, blobs = (WEIGHTS_FILE, INDEX_FILE, _SHARDS), folder.parents[1] / "blobs"
        folder = _while_growing(lambda: _download(name, patterns), blobs, on_growth)
    paths = _listed(folder)
    if missing := [path.name for path in paths if not path.is_file()]:
        raise StagewatchError(
            f"pretrained model {name} has no {missing[0]}; fetch it again, or if its weights are "
            "in pytorch_model.bin, load it with transformers and call save_pretrained"
        )
    return paths


def _listed(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).is_file() or not (folder / INDEX_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    shards = hub.read_json(str(folder), INDEX_FILE)["weight_map"].values()
    return [folder / shard for shard in sorted(set(shards))]


def _download(name: str, patterns: Sequence[str]) -> Path:
    """By the repository's listing, since mirrors do not all tell an absent file from an outage.

    The small files always come along, so that the cache holds them at the weights' revision.
    """
    from huggingface_hub import snapshot_download  # Only the `train` extra has it.

    wanted = ["config.json", *_TOKENIZER_FILES, *patterns]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # Which HTTP library's errors come through depends on the version.
        raise hub.UnavailableError(
            f"cannot download {name} from the Hugging Face hub ({type(error).__name__}); run "
            "`stagewatch prepare` where the hub can be reached, with room in HF_HOME"
        ) from error


def _while_growing(work: Callable[[], Path], blobs: Path, on_growth: Callable[[], None]) -> Path:
    """A long download is progress, also for ranks that wait for another's. A stuck one is not."""
    size = 0
    with ThreadPoolExecutor(1, "download") as pool:
        future = pool.submit(work)
        while not wait([future], _POLL_SECONDS).done:
            with suppress(FileNotFoundError):
                before, size = size, sum(path.stat().st_size for path in blobs.iterdir())
                if size != before:
                    on_growth()
        return future.result()
