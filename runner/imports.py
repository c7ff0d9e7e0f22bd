"""Act once other code has imported a module. Importing it ourselves would take time, and change what a job sees.

It imports nothing of ours, since it is loaded at the start of each of a measured job's processes.
"""

import sys
from collections.abc import Callable
from typing import Any


class _Finder:
    def __init__(self, name: str, act: Callable[[], object]) -> None:
        self.name, self.act = name, act

    def find_spec(self, name: str, *args: Any) -> Any:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, *args) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self.withdraw()
                self.act()

        loader.exec_module = execute_and_act
        return spec

    def withdraw(self) -> None:
        # A new list, since an import on another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def when_imported(name: str, act: Callable[[], object]) -> Callable[[], None]:
    """At once, if it is there already. What is returned ends the waiting."""
    finder = _Finder(name, act)
    if name in sys.modules:
        act()
    else:
        sys.meta_path.insert(0, finder)
    return finder.withdraw
