"""A callback for Hugging Face's Trainer: `Trainer(..., callbacks=[StagewatchCallback()])`."""

from contextlib import ExitStack
from numbers import Real
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from stagewatch.script import log, phase
from stagewatch.stopping import should_stop

RENAMED = {"learning_rate": "lr", "eval_loss": "val_loss"}
"""To the names that the built-in trainer uses, so that the curves can be compared."""


class StagewatchCallback(TrainerCallback):  # type: ignore[misc]
    """Sends the Trainer's metrics, marks its evaluation and saving, and saves before a pause.

    `patience` is how many seconds an evaluation or a save may go without progress. Outside
    Stagewatch the callback does nothing.
    """

    def __init__(self, patience: float = 1800) -> None:
        self._patience = patience
        self._phase = ExitStack()

    def on_log(
        self, args: Any, state: TrainerState, control: TrainerControl, **details: Any
    ) -> None:
        if state.is_world_process_zero:
            logs = (details.get("logs") or {}).items()
            numbers = {
                RENAMED.get(name, name): value for name, value in logs if isinstance(value, Real)
            }
            log(**{**numbers, "step": state.global_step})

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        log(step=state.global_step)
        if should_stop():
            control.should_save = control.should_training_stop = True
        self._mark_next(args, state, control)

    def _end_phase(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._phase.close()

    def _mark_next(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The Trainer has no event before it evaluates or saves, but its flags tell."""
        self._phase.close()
        if control.should_evaluate:
            self._phase.enter_context(phase("eval", patience=self._patience))
        elif control.should_save:
            self._phase.enter_context(phase("save", patience=self._patience))

    on_step_begin = on_save = on_train_end = _end_phase
    on_epoch_end = on_evaluate = _mark_next
