"""Check each swept value once, before the first point starts."""

from collections.abc import Iterator, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.composer import Composer, unresolved
from runner.config.overrides import Axis
from runner.config.stage_settings import idle_stages, require_stages_run
from runner.errors import InputError
from runner.pipeline.plan import Plan
from runner.sweep.grid import Grid


def listed_axes(composer: Composer, config: DictConfig) -> list[Axis]:
    """Those under hydra.sweeper.params. They stay unresolved, so that each point resolves its own."""
    params = unresolved(config.hydra.sweeper).get("params") or {}
    if not isinstance(params, dict):
        raise InputError("hydra.sweeper.params must hold `key: a,b` lines.")
    return composer.axes([f"{key}={_as_typed(values)}" for key, values in params.items()])


def _as_typed(values: object) -> str:
    return ",".join(map(str, values)) if isinstance(values, list) else str(values)


def check_values(composer: Composer, grid: Grid, first: DictConfig, typed: Sequence[Axis]) -> list[str]:
    """Each value is tried with the other axes at their first. `first` is the first point's config.

    It gives the keys that hold a secret as plain text.
    """
    first_plan = composer.plan(first)
    own = _sweep_of(composer, first, first_plan, typed)
    if missed := [axis.key for axis in own[0] if axis not in grid.axes and not axis.key.startswith("hydra")]:
        raise InputError(f"An experiment that is itself an axis cannot add axes, such as {missed[0]}.")
    idle_at_first, plain_secrets = idle_stages(first_plan), _plain_secrets(first, first_plan)
    idle_along: list[list[set[str]]] = []
    for at, together in enumerate(grid.dimensions):
        idle_along.append([idle_at_first])
        for values, config, plan, is_composed in _variants(composer, grid, at, first):
            idle_along[at].append(idle_stages(plan))
            if is_composed:
                plain_secrets += _plain_secrets(config, plan)
            if is_composed and _sweep_of(composer, config, plan, typed) != own:
                raise InputError(
                    f"{values} has other axes or sweep settings than {together[0].key}={together[0].label(0)}, and "
                    "one sweep has one grid. Run a sweep for each, or give the axes on the command line."
                )
    # A fixed setting must act at some point. A swept one must act at each, or two points would differ only in name.
    require_stages_run(grid.axes, idle_at_first.intersection(*(idle for along in idle_along for idle in along)))
    for at, together in enumerate(grid.dimensions):
        elsewhere = set().union(*(idle for other, along in enumerate(idle_along) if other != at for idle in along))
        # Where the dimension itself changes the pipeline, its points do differ.
        brought_in = idle_at_first - set.intersection(*idle_along[at])
        require_stages_run(together, elsewhere - brought_in)
    return plain_secrets


def _variants(
    composer: Composer, grid: Grid, at: int, first: DictConfig
) -> Iterator[tuple[str, DictConfig, Plan, bool]]:
    """For each later position on one dimension: its label, config and plan, and whether it was composed anew."""
    parser, together = OverridesParser.create(), grid.dimensions[at]
    # Composing takes a hundred times as long as setting a value, so only a group's option is composed.
    needs_composing = any(axis.is_group or "{" in "".join(axis.values) for axis in together)
    config = OmegaConf.merge(first)
    assert isinstance(config, DictConfig)
    for position in range(1, grid.lengths[at]):
        values = " ".join(f"{axis.key}={axis.label(position)}" for axis in together)
        try:
            if needs_composing:
                positions = [position * (other == at) for other in range(len(grid.dimensions))]
                overrides = grid.point(grid.index_of(positions)).overrides
                config = composer.compose([*unresolved(first.hydra.overrides.hydra), *overrides], RunMode.MULTIRUN)
            else:
                with composer.clear_errors():
                    for axis in together:
                        value = parser.parse_override(axis.override(position)).value()
                        OmegaConf.update(config, axis.key, value, force_add=True)
            plan = composer.plan(config)
        except InputError as error:
            raise InputError(f"With {values}: {error}") from error
        yield values, config, plan, needs_composing


def _sweep_of(composer: Composer, config: DictConfig, plan: Plan, typed: Sequence[Axis]) -> tuple[list[Axis], object]:
    """What a config says of the sweep itself, where the command line has not replaced it."""
    replaced = {axis.key for axis in typed}
    axes = [axis for axis in listed_axes(composer, config) if axis.key not in replaced]
    return sorted(axes, key=lambda axis: axis.key), plan.sweep


def _plain_secrets(config: DictConfig, plan: Plan) -> list[str]:
    return plan.secrets.keys_masked({key: value for key, value in unresolved(config).items() if key != "hydra"})
