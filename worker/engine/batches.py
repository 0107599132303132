"""The tokens that a rank sees. Every rank works out their shape for itself, middle stages too."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stagewatch.config.progress import Counters, Step
from stagewatch.config.spec import TrainerSpec

from .data.corpus import Corpus
from .model.loss import IGNORED
from .seeds import derive_seed
from .topology import Topology


@dataclass(frozen=True)
class Batch:
    """A global batch, read one microbatch at a time so that its size costs no memory."""

    read: Callable[[int, int], NDArray[np.int64]]
    first: int
    samples: int
    micro: int
    microbatches: int
    """On each data rank."""
    seq_len: int
    folds: int
    seed: int
    topology: Topology

    @property
    def tokens(self) -> int:
        return self.samples * self.folds * self.seq_len

    @property
    def shape(self) -> tuple[int, int]:
        """A microbatch's rows and positions on this rank."""
        return self.micro * self.folds, self.seq_len // self.topology.sequence.size

    def dropout_seed(self, microbatch: int) -> int:
        return derive_seed(self.seed, self._offset(microbatch))

    def load(self, microbatch: int) -> tuple[Tensor, Tensor]:
        """Inputs and targets on the device. Rows past the batch's end have ignored targets."""
        offset, used = self._offset(microbatch), self.folds * self.seq_len
        count = min(self.micro, self.samples - offset)
        pair = np.zeros((2, self.micro, used), dtype=np.int64)
        pair[1] = IGNORED
        if count > 0:
            samples = self.read(self.first + offset, count)
            pair[0, :count], pair[1, :count] = samples[:, :used], samples[:, 1 : used + 1]
        sequence, (rows, length) = self.topology.sequence, self.shape
        own = pair.reshape(2, rows, sequence.size, length)[:, :, sequence.rank]
        tensor = torch.from_numpy(own).contiguous()
        if self.topology.device.type == "cuda":
            tensor = tensor.pin_memory()  # or the copy would wait for the GPU to drain
        inputs, targets = tensor.to(self.topology.device, non_blocking=True)
        return inputs, targets

    def _offset(self, microbatch: int) -> int:
        data = self.topology.data
        return (microbatch * data.size + data.rank) * self.micro


def training_batch(
    spec: TrainerSpec, corpus: Corpus, topology: Topology, done: Counters, step: Step
) -> Batch:
    return Batch(
        read=corpus.train,
        first=done.samples,
        samples=step.batch_size,
        micro=spec.batch.micro,
        microbatches=step.microbatches,
        seq_len=step.seq_len,
        folds=step.folds,
        seed=derive_seed(spec.seed, "dropout", step.number),
        topology=topology,
    )


def validation_batch(spec: TrainerSpec, corpus: Corpus, topology: Topology) -> Batch:
    """The same samples at full length in every layout, filled up to what any schedule can run."""
    assert spec.model.seq_len is not None
    samples = min(spec.validation.samples, corpus.validation_size)
    wave = spec.batch.micro * topology.data.size * topology.pipeline.size
    return Batch(
        read=corpus.validation,
        first=0,
        samples=samples,
        micro=spec.batch.micro,
        microbatches=math.ceil(samples / wave) * topology.pipeline.size,
        seq_len=spec.model.seq_len,
        folds=1,
        seed=0,
        topology=topology,
    )
