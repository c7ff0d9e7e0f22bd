"""What a job holds on its device round the profiled step, which names the blocks in that step's memory events."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from runner.devices.base import Device
from runner.profiles.memory import FREED_MARK, Held
from runner.profiles.sources import Recorded
from runner.timing.memory_picture import held_in, is_cache, storages_by_part
from runner.torch_private import modules as internals
from runner.torch_private import optional, profiler, taps


class JobState:
    """It never follows a module's attributes, which may lead to a trainer and all of its data."""

    def __init__(self, device: Device, modules: Iterable[torch.nn.Module], optimizers: Iterable[object]) -> None:
        self._device, self._modules, self._found = device, list(modules), list(optimizers)
        self._found += [weight for module in self._modules for weight in module.parameters(recurse=False)]
        self._caches: list[weakref.ref[object]] = []
        self._watches: list[object] = []
        self._before: dict[int, Held] = {}
        self.after: dict[int, Held] = {}

    @contextmanager
    def watched(self, recorded: Recorded) -> Iterator[None]:
        with ExitStack() as stack:
            with optional("a quiet memory profile"):
                stack.enter_context(profiler.without_warnings())
            self._note_before(self._found, self._modules)
            yield
            self._watches.clear()
            if recorded.attribution:
                recorded.attribution.memory.blocks.hold(self._before)
            caches = [cache() for cache in self._caches]
            self.after = held_in(storages_by_part([*self._found, *caches], self._modules, self._device.kind))
        self._found, self._modules = [], []

    def see(self, arguments: Iterable[object]) -> None:
        """Those of a model's call."""
        if new := [each for each in arguments if is_cache(each) and all(each is not old() for old in self._caches)]:
            self._caches += map(weakref.ref, new)
            self._note_before(new, [])

    def _note_before(self, found: list[object], modules: list[torch.nn.Module]) -> None:
        storages = storages_by_part(found, modules, self._device.kind)
        self._before |= held_in(storages)
        with optional("the memory picture"):
            tell = taps.unseen_by_dynamo(partial(_mark_as_freed, internals.quick_range()))
            for storage in () if self._device.is_accelerator else storages:
                self._watches.append(weakref.ref(storage, partial(tell, storage.data_ptr())))


def _mark_as_freed(new_range: Callable[[str], Any], address: int, _: object) -> None:
    with new_range(f"{FREED_MARK}{address}"):
        pass
