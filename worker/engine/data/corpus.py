"""The samples of a run, as a pure function of its period and of how many have been read."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewatch.config.periods import Period
from stagewatch.config.progress import Counters
from stagewatch.config.spec import TrainerSpec
from stagewatch.config.weights import held_out_weight
from stagewatch.errors import StagewatchError

from ...probe import marks
from .cache import OnProgress
from .cursors import draw, go_on
from .order import Blend, shuffled
from .sources import Source, open_sources
from .tokenizer import Tokenizer, open_tokenizer
from .tokens import TRAINED, MappedTokens

_OPEN_FILES = 256
"""Each mapping holds a file descriptor, and a blend may have thousands of sources."""


class Sample(NamedTuple):
    """Where a sample comes from."""

    position: int
    """In the shuffled order, which is what `data.skip` counts."""
    source: Source
    epoch: int
    """How many times its source has been read through before."""
    start: int
    """The index of its first token in the source."""


class Rows(NamedTuple):
    """Samples, with seq_len + 1 values for each."""

    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]
    """Whether the loss covers a token. A sample's first is never predicted."""
    begins: NDArray[np.bool_]
    """Whether attention and positions start again at it."""


class Corpus:
    def __init__(self, sources: list[Source], trainer: TrainerSpec) -> None:
        assert trainer.model.seq_len, "the spec must be complete"
        assert trainer.model.vocab_size, "the spec must be complete"
        self.masks = any(source.packed for source in sources)
        """Whether the loss leaves out any tokens."""
        self._isolate = trainer.data.isolate_documents
        self.isolates = self.masks if self._isolate is None else self._isolate
        self.warnings = [warning for source in sources for warning in source.warnings]
        blended = len(trainer.data.sources)
        sources, self.held_out = sources[:blended], sources[blended:]
        self.sources = sources
        self._width = trainer.model.seq_len + 1
        self._vocab_size = trainer.model.vocab_size
        self._train = Blend([source.weight for source in sources])
        self._validating = self.held_out or [source for source in sources if source.validation]
        self._validation = Blend([held_out_weight(source.weight) for source in self._validating])
        self.validation_size = sum(len(source.validation) for source in self._validating)
        self._map = lru_cache(_OPEN_FILES)(MappedTokens)
        self.follow(*go_on([], trainer, Counters(), sources, [None] * len(sources)))

    def follow(self, period: Period) -> None:
        """Read each source on from where the period found it."""
        self._period = period
        self._dealt = [self._train.given(n, period.position) for n in range(len(self.sources))]

    def train_rows(self, first: int, count: int) -> Rows:
        """The `count` samples after the run's `first`."""
        return self.read([self.locate(consumed) for consumed in range(first, first + count)])

    def validation_rows(self, first: int, count: int) -> Rows:
        """Held-out samples. Their order ignores the seed, so that runs can be compared."""
        return self.read([self._locate_held_out(index) for index in range(first, first + count)])

    def locate(self, consumed: int) -> Sample:
        position = self._period.position_after(consumed)
        number, given = self._train.locate(position)
        source, cursor = self.sources[number], self._period.sources[number]
        epoch, index = draw(cursor, given - self._dealt[number], len(source.train))
        return Sample(position, source, epoch, source.train[index])

    def _locate_held_out(self, position: int) -> Sample:
        number, given = self._validation.locate(position)
        source = self._validating[number]
        epoch, index = divmod(given, size := len(source.validation))
        start = source.validation[shuffled(index, size, f"validation/{epoch}")]
        return Sample(position, source, epoch, start)

    def read(self, samples: Sequence[Sample]) -> Rows:
        shape = len(samples), self._width
        rows = Rows(np.empty(shape, np.int64), np.ones(shape, bool), np.zeros(shape, bool))
        for sample, tokens, trained, begins in zip(samples, *rows, strict=True):
            source, start = sample.source, sample.start
            file = source.packed or source.tokens
            tokens[:] = self._map(file).read(start, self._width)
            if source.packed or self._isolate:
                starts = file.documents(start, start + self._width) - start
                begins[starts] = self.isolates
            if source.packed:
                trained[:] = tokens >= TRAINED
                trained[starts] = False
                tokens &= ~TRAINED
            self._require_known(tokens, source, start)
        rows.trained[:, 0], rows.begins[:, 0] = False, True
        return rows

    def _require_known(self, row: NDArray[np.int64], source: Source, start: int) -> None:
        outside = np.flatnonzero((row < 0) | (row >= self._vocab_size))
        if outside.size:
            raise StagewatchError(
                f"data file {source.path} has token id {row[outside[0]]} (its token "
                f"{start + outside[0]:,}), but the model's vocabulary has only {self._vocab_size}; "
                "set data.tokenizer or model.vocab_size to what the data was tokenized with"
            )


def _tell_probe(source: Path, share: float | None) -> None:
    marks.progress()


def open_corpus(
    trainer: TrainerSpec,
    cache_dir: Path,
    on_progress: OnProgress = _tell_probe,
    *,
    tokenizer: Tokenizer | None = None,
) -> Corpus:
    """Opens the data of a completed spec, tokenizing what is not yet in the cache."""
    sources = open_sources(trainer, tokenizer or open_tokenizer(trainer), cache_dir, on_progress)
    corpus = Corpus(sources, trainer)
    # The wrong tokenizer mostly shows in any sample: better now, on all ranks, than in mid-run.
    for source in sources:
        corpus.read([Sample(0, source, 0, 0)])
    return corpus
