"""Undoes what a step does to the lists, dicts and objects among its inputs, such as `batch.pop("labels")`."""

from collections.abc import Callable, Iterator
from operator import is_
from types import ModuleType
from typing import Any

import torch

from runner.reach import reachable
from runner.workloads.callables.holder import TRAINING_STATE

# These are meant to move on from call to call.
STATEFUL: tuple[Any, ...] = (Callable, Iterator, ModuleType, torch.Tensor, *TRAINING_STATE)

Container = list[Any] | dict[Any, Any]


class Rewind:
    """Call it before each step. From the third call on it touches only what the first step changed."""

    def __init__(self, inputs: object) -> None:
        found = (item for _, item in reachable(inputs, closed=STATEFUL) if not isinstance(item, STATEFUL))
        containers = (item if isinstance(item, list | dict) else getattr(item, "__dict__", None) for item in found)
        self._saved = [(each, _contents(each)) for each in containers if isinstance(each, list | dict)]
        self._calls = 0

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 2:
            self._saved = [(container, saved) for container, saved in self._saved if _differs(container, saved)]
        for container, saved in self._saved if self._calls > 1 else ():
            container.clear()
            if isinstance(container, list):
                container += saved
            else:
                for key, value in zip(saved[::2], saved[1::2], strict=True):
                    container[key] = value


def _contents(container: Container) -> list[Any]:
    return list(container) if isinstance(container, list) else [part for pair in container.items() for part in pair]


def _differs(container: Container, saved: list[Any]) -> bool:
    now = _contents(container)
    return len(now) != len(saved) or not all(map(is_, now, saved))
