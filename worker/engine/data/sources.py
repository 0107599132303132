"""Opens the sources of `data.path`, and divides each into its splits."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path

import numpy as np

from stagewatch.config.architecture import BYTES_VOCAB_SIZE
from stagewatch.config.spec import CurriculumSpec, DataSpec, TrainerSpec
from stagewatch.config.weights import Weight
from stagewatch.errors import StagewatchError

from . import megatron
from .cache import Block, Cache, OnProgress, OnShare, identify
from .conversations import holds_messages
from .documents import first_record
from .encoding import encode_conversations, encode_texts
from .files import find_files, is_dataset, locate
from .hub_datasets import dataset_files
from .packing import pack
from .tokenizer import ByteTokenizer, Tokenizer
from .tokens import MappedTokens, TokenFile, split_points

_TOKENS_LOOKED_AT = 1 << 16
_TOKENS_COPIED = 1 << 20


@dataclass(frozen=True)
class Source:
    """A sample is seq_len + 1 tokens. In text, it shares its last with the next sample's first."""

    path: Path
    weight: Weight
    tokens: TokenFile
    train: range
    """The tokens at which the training samples start."""
    validation: range
    packed: TokenFile | None = None
    """For conversations: the file that the samples are in."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Found:
    """What a look at a source's start tells."""

    path: Path
    files: list[Path]
    indexed: list[TokenFile]
    has_messages: bool = False
    has_text: bool = False

    @property
    def is_chat(self) -> bool:
        return self.has_messages and not self.has_text


def open_sources(
    trainer: TrainerSpec, tokenizer: Tokenizer, cache_dir: Path, on_progress: OnProgress
) -> list[Source]:
    """One for each of `trainer.data_paths`."""
    cache, data = Cache(cache_dir, on_progress), trainer.data
    paths = list(map(locate, trainer.data_paths))
    sources: list[Source] = []
    try:
        # All are looked at first: a mistake in the last must not wait for hours of tokenizing.
        found = [_find(path, data, cache_dir) for path in paths]
        _require_fitting(found, trainer, tokenizer)
        for one, part in zip_longest(found, data.sources):
            opening = _conversations if one.is_chat else _texts
            sources.append(opening(one, part.weight if part else None, trainer, tokenizer, cache))
            on_progress(one.path, 1.0)
    except OSError as error:
        raise StagewatchError(
            f"cannot read data file {error.filename or paths[len(sources)]}: {error.strerror}"
        ) from error
    cache.prune()
    return sources


def _find(path: Path, data: DataSpec, cache_dir: Path) -> _Found:
    files = dataset_files(path, cache_dir) if is_dataset(path) else find_files(path)
    pairs = dict.fromkeys(map(megatron.find_pair, files))
    if indexed := [megatron.open_pair(*pair, data.split) for pair in pairs if pair]:
        if None in pairs:
            raise StagewatchError(
                f"{path} holds Megatron data beside other files, such as "
                f"{next(filter(megatron.is_text, files))}; name one kind with a glob, as in *.idx"
            )
        return _Found(path, [tokens.path for tokens in indexed], indexed)
    record = first_record(files, data.text_key)
    has_text = isinstance(record.get(data.text_key), str)
    return _Found(path, files, [], holds_messages(record, data.text_key), has_text)


def _require_fitting(found: list[_Found], trainer: TrainerSpec, tokenizer: Tokenizer) -> None:
    """The sources fit each other and the run's settings."""
    if text := next((one.path for one in found if not one.indexed), None):
        for tokens in (tokens for one in found for tokens in one.indexed):
            _require_one_vocabulary(text, tokens, trainer, tokenizer)
    blended, curriculum = found[: len(trainer.data.sources)], trainer.curriculum
    truncates = isinstance(curriculum, CurriculumSpec) and curriculum.mode == "truncate"
    if truncates and (chat := next((one.path for one in blended if one.is_chat), None)):
        raise StagewatchError(
            f"{chat} holds conversations, and a curriculum that truncates would cut off their "
            "answers; remove trainer.curriculum, or set curriculum.mode to reshape"
        )
    for held_out in found[len(blended) :]:
        trained = {file.resolve() for one in blended for file in one.files}
        if shared := next((file for file in held_out.files if file.resolve() in trained), None):
            raise StagewatchError(
                f"{shared} is in both data.path and validation.path, so the model would be "
                "trained on it; move it, or name the training files with a glob"
            )


def _require_one_vocabulary(
    text: Path, indexed: TokenFile, trainer: TrainerSpec, tokenizer: Tokenizer
) -> None:
    """Indexed data does not name its tokenizer, so its ids and the model's size must tell."""
    size, rows = tokenizer.size, trainer.model.vocab_size or 0
    count = min(indexed.count, _TOKENS_LOOKED_AT)
    if count and (largest := MappedTokens(indexed).read(0, count).max()) >= size:
        evidence = f"it holds the id {largest:,}"
    elif isinstance(tokenizer, ByteTokenizer) and rows > 2 * BYTES_VOCAB_SIZE:
        evidence = f"the model has {rows:,} tokens"
    else:
        return
    raise StagewatchError(
        f"{text} would be read with the tokenizer {trainer.data.tokenizer or 'bytes'}, of {size:,} "
        f"tokens, but {indexed.path} was made with another: {evidence}; set data.tokenizer to the "
        "one that made it"
    )


def _conversations(
    found: _Found, weight: Weight | None, trainer: TrainerSpec, tokenizer: Tokenizer, cache: Cache
) -> Source:
    """With no weight, all of them are held out."""
    assert trainer.model.seq_len, "the spec must be complete"
    path, key, width = found.path, trainer.data.text_key, trainer.model.seq_len + 1
    identity = [identify(found.files), tokenizer.identity, key, asdict(tokenizer.chat_template)]
    encode = partial(encode_conversations, found.files, tokenizer, key)
    tokens = cache.get(path, identity, np.dtype("<u4"), encode)
    if not (count := tokens.facts["conversations"]):
        raise StagewatchError(f"no conversation in {path} has an assistant's turn to train on")
    split = (0.0, 1.0, 0.0) if weight is None else trainer.data.split
    packing = [tokens.path.name, tokens.digest, width, split]
    packed = cache.get(path, packing, tokens.dtype, partial(pack, tokens, width, split))
    if weight is not None and not packed.facts["train"]:
        raise StagewatchError(
            f"data.split leaves none of the {count:,} conversations of {path} for training; add "
            "data, or raise its first share"
        )
    warnings = []
    if cut := packed.facts["cut"]:
        warnings.append(
            f"{cut:,} of the {count:,} conversations of {path} are longer than a sample, and are "
            "cut into pieces that do not see what came before; raise model.seq_len to keep them "
            "whole"
        )
    if unanswered := tokens.facts["unanswered"]:
        warnings.append(f"{unanswered:,} conversations of {path} have no answer, and are left out")
    middle = packed.facts["train"] * width
    train, validation = range(0, middle, width), range(middle, packed.count, width)
    return Source(path, weight or 1, tokens, train, validation, packed, warnings)


def _texts(
    found: _Found, weight: Weight | None, trainer: TrainerSpec, tokenizer: Tokenizer, cache: Cache
) -> Source:
    path, files = found.path, found.files
    key, seq_len = trainer.data.text_key, trainer.model.seq_len
    assert seq_len, "the spec must be complete"
    if len(found.indexed) == 1:
        (tokens,) = found.indexed
    elif found.indexed:
        dtype = np.result_type(*{shard.dtype for shard in found.indexed})
        tokens = cache.get(path, identify(files), dtype, partial(_joined, found.indexed))
    else:
        tokens = cache.get(
            path,
            [identify(files), tokenizer.identity, key],
            tokenizer.dtype,
            lambda on_share, _: encode_texts(files, tokenizer, key, on_share),
        )
    both = (
        f"the records of {path} hold a conversation too, but only their {key!r} is read, with the "
        "loss on all of it; to train on the assistant's turns, set data.text_key to messages"
    )
    warnings = [both] * (found.has_messages and key == "text")
    if weight is None:
        train, validation = range(0), _held_out(path, tokens, seq_len)
    else:
        train, validation = _split(path, tokens, trainer.data, seq_len)
    return Source(path, 1 if weight is None else weight, tokens, train, validation, None, warnings)


def _joined(shards: list[TokenFile], on_share: OnShare, facts: Counter[str]) -> Iterator[Block]:
    for number, shard in enumerate(shards):
        for first in range(0, shard.count, _TOKENS_COPIED):
            end = min(first + _TOKENS_COPIED, shard.count)
            tokens = MappedTokens(shard).read(first, end - first)
            yield Block(tokens, shard.documents(first, end) - first)
            on_share((number + end / shard.count) / len(shards))


def _held_out(path: Path, tokens: TokenFile, seq_len: int) -> range:
    if tokens.count <= seq_len:
        raise StagewatchError(
            f"validation.path {path} is too short: it has {tokens.count:,} tokens, and one sample "
            f"needs {seq_len + 1:,}; add text to it"
        )
    return range(0, tokens.count - seq_len, seq_len)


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
