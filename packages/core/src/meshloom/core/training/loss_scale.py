"""Dynamic loss scaling for 16-mixed."""

from dataclasses import dataclass

_STEPS_BEFORE_GROWTH = 2000
_SMALLEST = 1.0


@dataclass
class LossScale:
    """The factor of the loss under fp16. It follows the global gradient norm, so all ranks
    agree."""

    value: float
    good_steps: int = 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps == _STEPS_BEFORE_GROWTH:
            self.value, self.good_steps = self.value * 2, 0

    def back_off(self) -> bool:
        """Halve the scale after an overflow. False when the scale cannot be the cause."""
        if self.value <= _SMALLEST:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True
