"""What a sampled stack says that a rank is doing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from stagewatch.diagnosis import frames as stack
from stagewatch.diagnosis.activity import of_process, waits_for_loader
from stagewatch.diagnosis.evidence import Frame, Process, Thread
from stagewatch.report.model import Cause

Kind = Literal["model", "code", "data", "saving", "logging", "io", "lock", "device"]
"""`model` is inside torch's modules or optimizers, and `code` is whatever shows no other sign."""

CAUSES: dict[Kind, Cause] = {
    "data": "data_stall",
    "saving": "io_stall",
    "logging": "io_stall",
    "io": "io_stall",
    "lock": "lock_wait",
}
_MODEL = re.compile(
    r"torch/(?:nn|autograd|optim|_dynamo|_inductor|_functorch|distributed/pipelining)/|triton/"
    r"|deepspeed/runtime/(?:zero|pipe)/"
)
_RUNS_MODEL = re.compile(
    r"torch/nn/modules/module\.py:\w*call_impl$|torch/autograd/\w+\.py:backward$|torch/optim/.*:step$"
)
_TRANSFORMS = re.compile(r"torch(?:vision|audio)/transforms/")
_SAVES = re.compile(
    r"torch/serialization\.py:|torch/distributed/checkpoint/|safetensors/"
    r"|[^:]*:_?save(?:_(?:checkpoint|model|pretrained|state))?$"
)
_LOGS = re.compile(
    r"(?:logging|wandb|mlflow|tensorboardX?|torch/utils/tensorboard)/|tqdm/(?!.*:__iter__$)"
)
_PRINTS = re.compile(r"\bprint\(")
# The user's own functions are known by what they are commonly called.
_SAVING_NAME = re.compile(r"(?:^|(?<!_and)_)save(?:_|$)|(?:write|dump|upload)_(?:checkpoint|ckpt)")
_LOADING_NAME = re.compile(
    r"(?:load|fetch|read|next|get)\w{0,20}_(?:batch|data|sample|shard|example)"
    r"|collate|loader|__getitems?__$|^batches$"
)
_TRAINER_LOADS = re.compile(r"/worker/engine/(?:data/|batches\.py)")


@dataclass(frozen=True, eq=False)
class Activity:
    frames: Sequence[Frame]
    kind: Kind
    doing: str
    """Completes `rank 2 is ...`."""
    line: Frame | None
    awaits_helper: bool = False

    @property
    def place(self) -> str:
        """What stays the same from one profile to the next. All of the model is one place."""
        if self.kind == "model" or self.line is None:
            return self.kind
        return f"{self.kind} {self.line.file} {self.line.function}"


class Activities:
    """Reads each stack once, since the ranks of a large job have the same few."""

    def __init__(self) -> None:
        self._known: dict[object, Activity] = {}

    def of(self, frames: Sequence[Frame], on_device: bool) -> Activity:
        key = stack.outline(frames), on_device
        if key not in self._known:
            self._known[key] = _activity(frames, on_device)
        return self._known[key]


def _inside_model(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Whatever runs the model is no loader or logger, though it be called `get_batch_loss`."""
    if stack.shows(_TRANSFORMS, frames):  # They are modules too.
        return frames
    return list(takewhile(lambda frame: not stack.shows(_RUNS_MODEL, [frame]), frames))


def _activity(frames: Sequence[Frame], on_device: bool) -> Activity:
    line, inner = stack.own_line(frames), stack.called_by_user(frames)
    own, telling = [frame for frame in frames if stack.is_user(frame)], _inside_model(frames)
    names = [stack.bare_name(frame).lower() for frame in telling if stack.is_user(frame)]
    seen = of_process(Process(samples=[[Thread(main=True, frames=list(frames))]]))
    helped = seen.cause == "data_stall" or stack.joins_thread(frames)
    helped = helped and not stack.in_backward(frames)
    if stack.shows(_SAVES, frames) or any(map(_SAVING_NAME.search, names)):
        return Activity(frames, "saving", "saving", line)
    if waits_for_loader(frames):
        return Activity(frames, "data", "loading data", line, waits_for_loader(inner))
    loads = any(map(_LOADING_NAME.search, names)) or any(_TRAINER_LOADS.search(f.file) for f in own)
    if seen.cause == "lock_wait" and not (loads and helped):
        return Activity(frames, "lock", seen.doing, line, helped)
    if loads or seen.cause == "data_stall":
        return Activity(frames, "data", "loading data", line, helped)
    if on_device and stack.waits_for_device(frames):
        return Activity(frames, "device", "waiting for its GPU", line)
    if stack.shows(_LOGS, telling) or (line and not inner and _PRINTS.search(line.source or "")):
        return Activity(frames, "logging", "logging", line)
    if seen.cause == "io_stall":
        return Activity(frames, "io", "reading or writing", line)
    kind: Kind = "model" if stack.shows(_MODEL, frames) else "code"
    return Activity(frames, kind, seen.doing if seen.known else "computing", line)
