"""Opens the files of `data.path`, and divides each into its splits."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from stagewatch.config.spec import DataSpec
from stagewatch.errors import StagewatchError

from . import megatron
from .cache import OnProgress, tokenized
from .tokenizer import open_tokenizer
from .tokens import TokenFile, split_points


@dataclass(frozen=True)
class Source:
    """A sample is seq_len + 1 tokens, and shares its last with the next sample's first."""

    path: Path
    weight: float
    tokens: TokenFile
    train: range
    """The tokens at which the training samples start."""
    validation: range


def open_sources(
    data: DataSpec, seq_len: int, cache_dir: Path, on_progress: OnProgress
) -> list[Source]:
    paths = [Path(part.path).absolute() for part in data.sources]
    # Every path is looked for first: a typo in the last must not wait for hours of tokenizing.
    pairs = [_find(path) for path in paths]
    tokenizer = cache(lambda: open_tokenizer(data.tokenizer))
    sources = []
    for part, path, pair in zip(data.sources, paths, pairs, strict=True):
        try:
            if pair:
                tokens = megatron.open_pair(*pair, data.split)
            else:
                tokens = tokenized(path, tokenizer(), data.text_key, cache_dir, on_progress)
        except OSError as error:
            raise _unreadable(path, error) from error
        sources.append(Source(path, part.weight, tokens, *_split(path, tokens, data, seq_len)))
        on_progress(path, 1.0)
    return sources


def _find(path: Path) -> tuple[Path, Path] | None:
    """The Megatron pair at `path`, or None for a text file."""
    try:
        pair = megatron.find_pair(path)
        if pair or path.is_file():
            return pair
        found = "is not a file" if path.exists() else "does not exist"
    except OSError as error:
        raise _unreadable(path, error) from error
    raise StagewatchError(
        f"data file {path} {found}; data.path must name a text or JSON Lines file, or the prefix "
        "of a Megatron .bin/.idx pair, that every worker can read"
    )


def _unreadable(path: Path, error: OSError) -> StagewatchError:
    return StagewatchError(f"cannot read data file {error.filename or path}: {error.strerror}")


def _split(path: Path, tokens: TokenFile, data: DataSpec, seq_len: int) -> tuple[range, range]:
    cuts = tokens.document_cuts
    # Megatron's cuts keep its validation documents ours, but few documents cannot be divided so.
    if cuts is None or cuts[0] == 0 or (data.split[1] and cuts[0] == cuts[1]):
        cuts = split_points(tokens.count, data.split)
    validation, test = cuts
    if validation <= seq_len:
        raise StagewatchError(
            f"data file {path} is too short: it has {tokens.count:,} tokens, {validation:,} of "
            f"them for training, and one sample needs {seq_len + 1:,}; add data, or lower "
            "model.seq_len"
        )
    return range(0, validation - seq_len, seq_len), range(validation, test - seq_len, seq_len)
