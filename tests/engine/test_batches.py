"""A step reads its microbatches once, as far as they fit in the memory that is kept for them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stagewatch.worker.engine import batches
from stagewatch.worker.engine.data.corpus import Rows

MICROBATCH_BYTES = 3 * 2 * 4 * 8


@pytest.mark.parametrize(("room", "read_again"), [(4, []), (3, [4, 6]), (0, [0, 2, 4, 6])])
def test_only_what_does_not_fit_is_read_again(room, read_again, monkeypatch):
    monkeypatch.setattr(batches, "KEPT_BYTES", room * MICROBATCH_BYTES)
    reads = []

    def read(first, count):
        reads.append(first)
        tokens = np.arange(5 * first, 5 * (first + count)).reshape(count, 5)
        return Rows(tokens, np.ones((count, 5), bool), np.zeros((count, 5), bool))

    alone = SimpleNamespace(rank=0, size=1)
    topology = SimpleNamespace(data=alone, sequence=alone, device=torch.device("cpu"))
    shape = {"samples": 8, "micro": 2, "microbatches": 4, "seq_len": 4, "folds": 1}
    batch = batches.Batch(read, 0, **shape, seed=0, topology=topology, isolates=True, trained=32)

    for _ in range(2):
        for number in range(4):
            inputs, targets = batch.load(number)
            assert batch.describe(number, 1).documents.lengths == [4, 4]
            assert inputs[:, 0].tolist() == [10 * number, 10 * number + 5]
            assert torch.equal(targets, inputs + 1)

    assert reads == [0, 2, 4, 6, *read_again]
