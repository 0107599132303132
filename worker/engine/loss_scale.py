"""fp16's loss scale. Every rank sees the same overflows, so each keeps the same state."""

from pydantic import BaseModel, ConfigDict

from stagewatch.config.spec import LossScaleSpec

MOST_SKIPPED_IN_A_ROW = 50


class LossScale(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    value: float
    good_steps: int = 0
    """Since the last overflow or growth."""
    overflows: int = 0
    """Since the last growth."""
    skipped: int = 0
    skipped_in_a_row: int = 0

    def under(self, spec: LossScaleSpec) -> "LossScale":
        """A checkpoint's state, continued with settings that may have changed."""
        return self._with(value=max(self.value, spec.minimum) if spec.dynamic else spec.initial)

    def after_update(self, spec: LossScaleSpec) -> "LossScale":
        if spec.dynamic and self.good_steps + 1 >= spec.window:
            return LossScale(value=2 * self.value, skipped=self.skipped)
        return self._with(good_steps=self.good_steps + 1, skipped_in_a_row=0)

    def after_overflow(self, spec: LossScaleSpec) -> "LossScale":
        shrinks = spec.dynamic and self.overflows + 1 >= spec.hysteresis
        return LossScale(
            value=max(self.value / 2, spec.minimum) if shrinks else self.value,
            overflows=self.overflows + 1,
            skipped=self.skipped + 1,
            skipped_in_a_row=self.skipped_in_a_row + 1,
        )

    def _with(self, **changes: float) -> "LossScale":
        return self.model_copy(update=changes)
