"""How to compile. It imports without torch, so that bad settings are refused at once."""

from dataclasses import dataclass, field
from typing import Any

from runner.accuracy.tolerances import Tolerance, default_tolerances
from runner.errors import InputError, require_choice, require_range

STRATEGIES = ("auto", "whole", "regional", "piecewise", "aot")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
GRAPH_MODES = ("reduce-overhead", "max-autotune")
MOST_SHAPES = 64


@dataclass
class CompileOptions:
    strategy: str = "auto"
    backend: str = "inductor"
    """A back end that torch knows by name, or `pkg.mod:function`."""
    mode: str = "default"
    dynamic: bool | None = False
    """Symbolic shapes: never, always, or (null) once a shape has changed."""
    fullgraph: bool = False
    """Fail at a graph break."""
    embeddings: bool = True
    """Whether `regional` compiles a bare embedding table. Eager's backward can be faster for a large one."""
    split_ops: list[str] = field(default_factory=lambda: ["attention", "custom"])
    """Where `piecewise` cuts: op names, `attention` for every attention op, `custom` for every custom op."""
    shapes: list[int] = field(default_factory=list)
    """Sizes for which `piecewise` specialises its symbolic pieces."""
    aot_retries: int = 3
    debug: bool = False
    """Compare each graph or piece with eager when it first runs."""
    tolerances: dict[str, Tolerance] = field(default_factory=default_tolerances)
    on_mismatch: str = "fail"
    """What follows when `debug` finds a piece that differs: `fail`, or run it in `eager` mode."""
    eager_pieces: Any = field(default_factory=list)
    """The `graph_index` of each graph or piece to leave uncompiled, or `all`."""

    def __post_init__(self) -> None:
        require_choice("compile.strategy", self.strategy, STRATEGIES)
        require_choice("compile.mode", self.mode, MODES)
        require_choice("compile.on_mismatch", self.on_mismatch, ("fail", "eager"))
        require_range("compile.aot_retries", self.aot_retries, 0, 20)
        require_range("The length of compile.shapes", len(self.shapes), 0, MOST_SHAPES)
        for size in self.shapes:
            require_range("Each of compile.shapes", size, 2, 2**40)
        for name, tolerance in self.tolerances.items():
            require_choice("dtype in compile.tolerances", name, default_tolerances())
            require_range(f"compile.tolerances.{name}.rtol", tolerance.rtol, 0, 1)
            require_range(f"compile.tolerances.{name}.atol", tolerance.atol, 0, 1_000)
        ids = self.eager_pieces
        if ids != "all" and not (isinstance(ids, list) and all(type(index) is int and index >= 0 for index in ids)):
            raise InputError(f"compile.eager_pieces must be `all` or a list of ids such as [0,3], not {ids!r}.")
        if self.mode != "default" and self.backend != "inductor":
            raise InputError(f"compile.mode={self.mode} is one of Inductor's modes. It needs compile.backend=inductor.")
        if self.shapes and self.strategy not in ("auto", "piecewise"):
            raise InputError(f"compile.shapes needs compile.strategy=piecewise, not {self.strategy}.")
        if self.strategy == "aot" and (self.debug or self.eager_pieces):
            raise InputError("An aot artifact has no pieces to check or leave out. Use compile.strategy=piecewise.")
        if self.on_mismatch == "eager" and not self.debug:
            raise InputError("compile.on_mismatch=eager acts on what compile.debug=true finds. Set that too.")

    def choose_strategy(self, repeated: int | None, decodes: bool) -> tuple[str, str]:
        """The strategy, and why. `repeated` counts the modules that repeat, and is None for a model with no blocks."""
        if self.strategy == "regional" and repeated is None:
            return "whole", "regional was asked for, but the workload has no repeated blocks"
        if self.strategy != "auto":
            return self.strategy, "asked for"
        if self.debug or self.shapes or (isinstance(self.eager_pieces, list) and self.eager_pieces):
            return "piecewise", "the settings name pieces"
        if self.fullgraph:
            return "whole", "compile.fullgraph asks for one graph"
        if repeated is None:
            return "whole", "the workload has no repeated blocks"
        if decodes:
            return "whole", "a decode step is bound by launches, and each block reads its own slot of the KV cache"
        if self.mode in GRAPH_MODES:
            return (
                "whole",
                f"compile.mode={self.mode} replays device graphs, and one graph is faster than one per block",
            )
        return "regional", f"{repeated} modules repeat"
