"""The time of a collective, from the links that its group crosses."""

import math

from runner.errors import InputError
from runner.predict.costs import Coefficients
from runner.predict.kernels import Collective
from runner.results.presets import Link, Preset

LINK_SHAPES = {
    "collective start": 10e-6,
    "collective hop": 1e-6,  # Seconds for each further chip of a host.
    "network hop": 5e-6,  # Seconds for each further host.
    "collective ramp": 0.8,  # The norm that joins latency and transfer. Below 1, middling sizes suffer from both.
    "local transfer": 1 / 0.7,  # Times the wire's time.
    "network transfer": 1 / 0.85,
}


def traits_of(collective: Collective, fan: int) -> list[str]:
    """Inside a host, where `fan` of its chips take part."""
    return [f"transfer {collective.kind}", f"transfer among {fan}", f"transfer {collective.kind} among {fan}"]


def collective_seconds(collective: Collective, preset: Preset, coefficients: Coefficients) -> float:
    """Each link carries what the links inside it have not already exchanged."""
    if collective.ranks == 1:
        return 0.0
    shapes = {name: coefficients.get(name, usual) for name, usual in LINK_SHAPES.items()}
    kind, inner, transfers, hops = collective.kind, 1, [], 0.0
    for scope, link, reached in _levels(collective, preset):
        fan, is_far = math.ceil(reached / inner), scope in ("pod", "network")
        if kind == "all_to_all":
            share = (reached - inner) / collective.ranks
        else:
            share = 1 if kind == "send" else (1 if kind == "broadcast" else 1 - 1 / fan) / inner
        bandwidth = link.bandwidth.value
        if link.topology == "mesh" and link.chips:
            bandwidth *= (1 if kind == "send" else reached - 1) / (link.chips.value - 1)
        slowdown = shapes["network transfer" if is_far else "local transfer"]
        if not is_far:
            slowdown *= math.prod(coefficients.get(trait, 1) for trait in traits_of(collective, fan))
        transfers.append(collective.bytes * share / bandwidth * slowdown)
        # Between many hosts, the libraries leave their rings for trees or halving.
        hops += shapes["network hop"] * 2 * math.log2(fan) if is_far else shapes["collective hop"] * (fan - 1)
        inner = reached
    # A ring through switches keeps all its links busy at once. A mesh finishes before the network begins.
    in_turn = any(link.topology == "mesh" for link in preset.links.values())
    passes, norm = 2 if kind == "all_reduce" else 1, shapes["collective ramp"]
    latency, transfer = shapes["collective start"] + passes * hops, passes * (sum if in_turn else max)(transfers)
    return float((latency**norm + transfer**norm) ** (1 / norm))


def _levels(collective: Collective, preset: Preset) -> list[tuple[str, Link, int]]:
    """The links in use, each with how many of the group it joins."""
    levels, inner = [], 1
    for scope, link in preset.links.items():
        reached = min(collective.ranks, int(link.chips.value) // collective.stride) if link.chips else collective.ranks
        if reached > inner:
            levels.append((scope, link, inner := reached))
    if inner < collective.ranks:
        raise InputError(
            f"The preset {preset.name} has no link that joins {collective.ranks * collective.stride} chips. "
            "Add its links to the preset, or predict for fewer chips."
        )
    return levels
