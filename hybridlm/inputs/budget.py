"""Lets whoever builds a request stop the work from another thread, or move it elsewhere when it proves costly."""

import math


class Interrupted(Exception):
    """No fault of the input, so it is no ValueError."""


class Cancelled(Interrupted):
    """The caller has left."""


class OverBudget(Interrupted):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"The work needs about {seconds:.2f} s.")
        self.seconds = seconds


class Budget:
    """Processor seconds for decoding images and compiling constraints. By default there is no end to them."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds = seconds
        self._spent = 0.0
        self._cancelled = False

    def cancel(self) -> None:
        """Any thread may call it."""
        self._cancelled = True

    def spend(self, seconds: float = 0.0) -> None:
        """Call it before work that is expected to take this long, and with no argument wherever work can stop."""
        if self._cancelled:
            raise Cancelled
        self._spent += seconds
        if self._spent > self._seconds:
            raise OverBudget(self._spent)
