"""What a stack says by itself: whose code a frame is, and which well-known wait it shows."""

import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

from .evidence import Frame, Thread

STORE_WAIT = "a wait on the store"

_INSTALLED = re.compile(r"(?:site|dist)-packages/|/[lL]ib/python3[.\d]*t?/")
_PROBE = re.compile(r"(?:^|/)_?stagewatch_probe/")
# The built-in trainer stands where the user's script would, wherever it is installed.
_TRAINER = "stagewatch/worker/engine/"
# py-spy shortens a path to its package, so a pasted dump shows libraries only by their names.
_PLUMBING = sys.stdlib_module_names | {"torch", "stagewatch_probe"}
_LIBRARIES = _PLUMBING | set(
    """accelerate apex boto3 botocore datasets debugpy deepspeed fairscale filelock flash_attn
    fsspec h5py httpcore httpx huggingface_hub ipdb IPython lightning lightning_fabric mlflow numpy
    pandas PIL pyarrow pytorch_lightning ray requests s3fs safetensors scipy sentry_sdk streaming
    tensorboard tensorboardX tokenizers torchdata torchvision tqdm transformer_engine transformers
    triton urllib3 wandb webdataset multiprocess joblib dill""".split()  # noqa: SIM905
)

_COMMUNICATION = re.compile(
    r"torch/distributed/(?:distributed_c10d|rendezvous|_functional_collectives|nn/functional)\.py:"
    r"(?!wrapper$)"
)
_C10D = re.compile(r"torch/distributed/(?:distributed_c10d|c10d_logger)\.py:")
_NATIVE_COMMUNICATION = re.compile(r"c10d::|gloo::|nccl", re.IGNORECASE)
# Much else is called a store, such as `feature_store`. Only torch's waits for a list of keys.
_STORE_WAIT = re.compile(
    r"(?:\b|tcp|prefix|default|dist|c10d|rdzv|pg)_?store(?:\(\))?\.(?:wait|get)\("
    r"|store\w{0,20}\.wait\(\[",
    re.IGNORECASE,
)
_DEVICE_SOURCE = re.compile(r"\.(?:item|tolist|cpu|numpy|nonzero|synchronize)\(")
# Library functions that do little but read a value back from the device.
_DEVICE_FUNCTION = re.compile(
    r"torch/(?:cuda|accelerator)/\w+\.py:synchronize$|torch/_tensor\.py:__format__$"
    r"|torch/_tensor_str\.py:|torch/(?:cuda/)?amp/grad_scaler\.py:_maybe_opt_step$"
    r"|deepspeed/runtime/utils\.py:from_meta$|deepspeed/.*:(?:synchronize|has_overflow)$"
)
_DEVICE_NATIVE = re.compile(r"cu(?:da)?(?:Stream|Event|Device|Ctx)Synchronize|cu(?:da)?Memcpy")

# Loops that only serve the process's other threads, and never run the user's code. A thread that
# may (a timer, a pool's callbacks, a server) must stay off this list: it could end a deadlock.
_PASSIVE_LOOP = re.compile(
    r"multiprocessing/queues\.py:_feed$|multiprocessing/resource_sharer\.py:_serve$"
    r"|logging/handlers\.py:_monitor$|tqdm/_monitor\.py:run$|rich/(?:live|progress)\.py:run$"
    r"|(?:alive_progress|progressbar|yaspin|halo)/|.*lightning/.*progress/\w+\.py:run$"
    r"|.*lightning.*/launchers/subprocess_script\.py:run$"
    r"|torch/utils/data/_utils/pin_memory\.py:_pin_memory_loop$"
    r"|torch/_inductor/compile_worker/(?:subproc_pool|utils|timer)\.py:"
    r"|tensorboardX?/.*event_file_writer\.py:run$|(?:wandb|sentry_sdk|mlflow)/"
)
_IDLE_POOL = re.compile(r"concurrent/futures/thread\.py:(?:_worker|get_task)$")
_THREAD_WAIT = re.compile(r"threading\.py:(?:wait|join|acquire|_wait_for_tstate_lock|_shutdown)$")
_THREAD_JOIN = re.compile(
    r"threading\.py:(?:join|_shutdown)$|concurrent/futures/_base\.py:(?:result|wait|as_completed)$"
)
EXITING = re.compile(r"threading\.py:_shutdown$|multiprocessing/util\.py:_exit_function$")
_PROCESS_START = re.compile(r"multiprocess(?:ing)?/process\.py:_bootstrap$")
# What a script calls to hand its whole loop to a framework.
_LOOP_ENTRIES = ("fit", "train", "run", "launch", "main", "validate", "test", "predict")
_BACKWARD = re.compile(r"torch/autograd/\w+\.py:(?:_engine_run_backward|backward|grad)$")


@lru_cache(maxsize=4096)
def library_path(file: str) -> str | None:
    """The path inside its library, such as `torch/nn/module.py`. None for the user's own code."""
    if _PROBE.search(file):
        return "stagewatch_probe/"
    if _TRAINER in file:
        return None
    inside = _INSTALLED.split(file)
    if len(inside) > 1:
        return inside[-1]
    if file.startswith("<"):
        return file.removeprefix("<frozen ").strip("<>").replace(".", "/") + ".py"
    known = _LIBRARIES if "/" in file else _PLUMBING
    return file if _package(file) in known else None


def _package(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")


def is_user(frame: Frame) -> bool:
    return not frame.native and library_path(frame.file) is None


def is_plumbing(frame: Frame) -> bool:
    """Python's own code, or torch's, as against a framework's or the user's."""
    return frame.native or _package(library_path(frame.file) or "") in _PLUMBING


def is_top_level(frame: Frame) -> bool:
    return frame.function in ("<module>", "_run_module_as_main")


def bare_name(frame: Frame) -> str:
    """Newer py-spy versions put the class or enclosing function before a function's name."""
    return frame.function.rpartition(".")[2]


def qualified(frame: Frame) -> str:
    """`LIBRARY_PATH:FUNCTION`, which the tables of known waits match. Empty for other code."""
    path = None if frame.native else library_path(frame.file)
    return f"{path}:{bare_name(frame)}" if path else ""


def python_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not frame.native]


def innermost(frames: Sequence[Frame]) -> Frame | None:
    """The line that Python is executing."""
    return next((frame for frame in frames if not frame.native), None)


def called_by_user(frames: Sequence[Frame]) -> list[Frame]:
    """The library frames inside the user's innermost line."""
    return list(takewhile(lambda frame: not is_user(frame), frames))


def own_line(frames: Sequence[Frame]) -> Frame | None:
    """The innermost line of the user's code, or else of a framework, or else of anything.

    A line such as `trainer.fit()` says nothing, and gives way to the framework's.
    """
    framework = [frame for frame in called_by_user(frames) if not is_plumbing(frame)]
    user = next(filter(is_user, frames), None)
    if user and not (len(framework) > 2 and any(map(_enters_loop, framework[-2:]))):
        return user
    return framework[0] if framework else innermost(frames)


def _enters_loop(frame: Frame) -> bool:
    return bare_name(frame) in _LOOP_ENTRIES


def since_fork(frames: Sequence[Frame]) -> list[Frame]:
    """A forked process still has its parent's frames under its own."""
    return list(takewhile(lambda frame: not _PROCESS_START.match(qualified(frame)), frames))


def after_parting(one: Sequence[Frame], other: Sequence[Frame]) -> tuple[list[Frame], list[Frame]]:
    """Two stacks from the function in which they part: outermost first, and without plumbing."""
    first, second = ([f for f in reversed(frames) if not is_plumbing(f)] for frames in (one, other))
    functions = [(frame.file, frame.function) for frame in second]
    for index, frame in enumerate(first):  # Either may lack its outer frames.
        if (frame.file, frame.function) in functions:
            first, second = first[index:], second[functions.index((frame.file, frame.function)) :]
            break
    pairs = zip(outline(first), outline(second), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return first[shared:], second[shared:]


def shows(pattern: re.Pattern[str], frames: Sequence[Frame]) -> bool:
    return any(pattern.match(qualified(frame)) for frame in frames)


def outline(frames: Sequence[Frame]) -> tuple[tuple[str, str, int | None], ...]:
    """What two equal stacks have in common."""
    return tuple([(f.function, f.file, f.line) for f in frames if not f.native])


def communication(frames: Sequence[Frame]) -> str | None:
    """The torch.distributed function that the stack is inside."""
    inner = called_by_user(frames)
    entered = [bare_name(frame) for frame in inner if _COMMUNICATION.match(qualified(frame))]
    if entered:
        return entered[-1]
    if (line := innermost(frames)) and _STORE_WAIT.search(line.source or ""):
        return STORE_WAIT
    if any(frame.native and _NATIVE_COMMUNICATION.search(frame.function) for frame in inner):
        return "communication"
    return None


def caller(frames: Sequence[Frame]) -> Frame | None:
    """The frame that called into torch.distributed's own functions."""
    inside = [i for i, frame in enumerate(frames) if _C10D.match(qualified(frame))]
    return innermost(frames[inside[-1] + 1 :] if inside else frames)


def waits_for_device(frames: Sequence[Frame]) -> bool:
    """Whether the stack reads from a GPU, and so waits for all that was queued on it before."""
    line = innermost(frames)
    if line and (
        _DEVICE_SOURCE.search(line.source or "") or _DEVICE_FUNCTION.match(qualified(line))
    ):
        return True
    return any(frame.native and _DEVICE_NATIVE.search(frame.function) for frame in frames)


def in_backward(frames: Sequence[Frame]) -> bool:
    """Whether the stack waits for the autograd engine, which on a GPU has threads of its own."""
    return shows(_BACKWARD, python_frames(frames)[:1])


def joins_thread(frames: Sequence[Frame]) -> bool:
    """Whether the stack waits for another thread to finish its work."""
    asleep = shows(_THREAD_WAIT, python_frames(frames)[:1])
    return (asleep and shows(_THREAD_JOIN, called_by_user(frames))) or in_backward(frames)


def is_python_thread(frames: Sequence[Frame]) -> bool:
    """Whether `threading` started the stack, as it does not those of autograd's threads."""
    return any(qualified(frame) == "threading.py:_bootstrap_inner" for frame in frames)


def is_passive(thread: Thread) -> bool:
    """Whether this is a library's thread that will never communicate or run the user's code."""
    if thread.main:
        return False
    frames = python_frames(thread.frames)
    if any(map(is_user, frames)):
        return False
    return not frames or shows(_IDLE_POOL, frames[:1]) or shows(_PASSIVE_LOOP, frames)
