"""Which optimizer's step ends a step of the job."""

from collections import OrderedDict

MOST_KNOWN = 4096
MOST_STEPS_OF_OTHERS = 32


class Optimizers:
    """The one that was the last to take its first step, as a GAN's generator is. If it falls silent, another."""

    def __init__(self) -> None:
        self._steps_since_end: OrderedDict[int, int] = OrderedDict()
        self._last: int | None = None
        self._stepped: list[int] = []

    def ends_step(self, optimizer: int) -> bool:
        steps = self._steps_since_end
        if optimizer not in steps or steps[optimizer] >= MOST_STEPS_OF_OTHERS:
            self._last = optimizer
        steps[optimizer] = steps.get(optimizer, 0) + 1
        self._stepped.append(optimizer)
        if optimizer != self._last:
            return False
        while self._stepped:
            steps[self._stepped.pop()] = 0
        if len(steps) > MOST_KNOWN:
            steps.popitem(last=False)
        return True
