"""`ops`: the one object through which a model calls the ops that a run has loaded."""

from typing import Any

from runner.errors import unknown


class Namespace:
    """It holds nothing but ops, so that an op may have any name."""

    def __getattr__(self, name: str) -> Any:
        if not vars(self):
            raise AttributeError(
                f"No custom op '{name}' is loaded. List its module in custom_ops.modules, "
                f"and look up ops.{name} inside the step: the workload is built before the ops are loaded."
            )
        raise AttributeError(str(unknown("custom op", name, vars(self))))


ops = Namespace()
