"""The tokens that a rank sees. Every rank works out their shape for itself, middle stages too."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from stagewatch.config.progress import Counters, Step
from stagewatch.config.spec import TrainerSpec

from ..probe.marks import mark
from .data.corpus import Corpus, Rows
from .devices import to_device
from .model.context import Microbatch
from .model.documents import Documents
from .model.loss import IGNORED
from .seeds import derive_seed
from .topology import Topology

KEPT_BYTES = 64 << 20
"""Of microbatches that have been read. One is needed to count, to describe and to load it."""


@dataclass(frozen=True)
class Batch:
    """A global batch, read one microbatch at a time so that any size fits in memory."""

    read: Callable[[int, int], Rows]
    first: int
    samples: int
    micro: int
    microbatches: int
    """On each data rank."""
    seq_len: int
    folds: int
    seed: int
    topology: Topology
    isolates: bool
    trained: int
    """The tokens that the loss covers, on all ranks."""
    _kept: dict[int, NDArray[np.int64]] = field(default_factory=dict)
    read_seconds: list[float] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return self.samples * self.folds

    @property
    def shape(self) -> tuple[int, int]:
        """A microbatch's rows and positions on this rank."""
        return self.micro * self.folds, self.seq_len // self.topology.sequence.size

    def describe(self, microbatch: int, loss_factor: float) -> Microbatch:
        """What every stage needs to know of it."""
        seed = derive_seed(self.seed, self._offset(microbatch))
        documents = None
        if self.isolates:
            begins = self.whole_rows(microbatch)[2]
            lengths = np.diff(np.flatnonzero(begins), append=begins.size)
            documents = Documents(lengths.tolist(), self.topology.device)
        token_weight = loss_factor / max(self.trained, 1)
        return Microbatch(seed, token_weight, loss_factor / self.rows, documents)

    def load(self, microbatch: int) -> tuple[Tensor, Tensor]:
        """Inputs and targets on the device."""
        sequence, (rows, length) = self.topology.sequence, self.shape
        pair = self.whole_rows(microbatch)[:2].reshape(2, rows, sequence.size, length)
        inputs, targets = to_device(pair[:, :, sequence.rank], self.topology.device)
        return inputs, targets

    def whole_rows(self, microbatch: int) -> NDArray[np.int64]:
        """Inputs, targets, and 1 where a document begins. Past the batch's end, none is trained."""
        if microbatch in self._kept:
            return self._kept[microbatch]
        offset, used = self._offset(microbatch), self.folds * self.seq_len
        count = min(self.micro, self.samples - offset)
        inputs, targets, begins = whole = np.zeros((3, self.micro, used), dtype=np.int64)
        targets[:] = IGNORED
        if count > 0:
            mark(doing="data", microbatch=microbatch)
            began = time.perf_counter()
            samples = self.read(self.first + offset, count)
            self.read_seconds.append(time.perf_counter() - began)
            inputs[:count], begins[:count] = samples.tokens[:, :used], samples.begins[:, :used]
            targets[:count] = np.where(samples.trained, samples.tokens, IGNORED)[:, 1 : used + 1]
        begins[:, :: self.seq_len] = 1
        if (len(self._kept) + 1) * whole.nbytes > KEPT_BYTES and self._kept:
            self._kept.popitem()  # The newest, since each pass begins at the first again.
        self._kept[microbatch] = whole
        return whole

    def _offset(self, microbatch: int) -> int:
        data = self.topology.data
        return (microbatch * data.size + data.rank) * self.micro


def training_batch(
    spec: TrainerSpec, corpus: Corpus, topology: Topology, done: Counters, step: Step
) -> Batch:
    batch = Batch(
        read=corpus.train_rows,
        first=done.samples,
        samples=step.batch_size,
        micro=spec.batch.micro,
        microbatches=step.microbatches,
        seq_len=step.seq_len,
        folds=step.folds,
        seed=derive_seed(spec.seed, "dropout", step.number),
        topology=topology,
        isolates=corpus.isolates,
        trained=step.tokens,
    )
    return _counted(batch) if corpus.masks else batch


def validation_batch(spec: TrainerSpec, corpus: Corpus, topology: Topology) -> Batch:
    """The same samples at full length in every layout, filled up to what any schedule can run."""
    assert spec.model.seq_len is not None
    samples = min(spec.validation.samples, corpus.validation_size)
    wave = spec.batch.micro * topology.data.size * topology.pipeline.size
    batch = Batch(
        read=corpus.validation_rows,
        first=0,
        samples=samples,
        micro=spec.batch.micro,
        microbatches=math.ceil(samples / wave) * topology.pipeline.size,
        seq_len=spec.model.seq_len,
        folds=1,
        seed=0,
        topology=topology,
        isolates=corpus.isolates,
        trained=samples * spec.model.seq_len,
    )
    return _counted(batch) if corpus.masks else batch


def _counted(batch: Batch) -> Batch:
    """The first microbatch's gradient already needs the count. All ranks call it together."""
    targets = (batch.whole_rows(number)[1] for number in range(batch.microbatches))
    own = sum(int(np.count_nonzero(part != IGNORED)) for part in targets)
    total = torch.tensor(own, device=batch.topology.device)
    dist.all_reduce(total)
    copies = dist.get_world_size() // batch.topology.data.size
    return replace(batch, trained=int(total) // copies)
