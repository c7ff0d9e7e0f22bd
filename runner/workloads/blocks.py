"""Finds a model's repeated blocks and its heads. Checkpointing, sharding, fusing and compiling all work on them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from runner.errors import InputError
from runner.torch_private import autograd
from runner.workloads.callables.holder import Holder

CONTAINERS = (nn.ModuleList, nn.ModuleDict)
LISTS = (*CONTAINERS, nn.Sequential)
# Matmuls, attention on any device, and the collectives whose results are no larger than their inputs.
KEPT_BY_SELECTIVE = re.compile(
    r"aten::(mm|addmm|_scaled_mm|_grouped_mm|_scaled_dot_product_\w+)|npu::npu_fusion_attention\w*|flex_attention"
    r"|mfu_runner::flash_attention|_c10d_functional::(reduce_scatter_tensor|all_to_all_single)"
)


class BlockFinder:
    """It remembers its answers, so the model must not change meanwhile."""

    def __init__(self) -> None:
        self.structure = cache(self._structure)
        """Equal for modules of one class with the same weight shapes throughout."""
        self.holds_blocks = cache(self._holds_blocks)

    def twins_in(self, parent: nn.Module) -> list[nn.Module]:
        """The children that repeat. Twin models, such as a student and its teacher, are no blocks."""
        candidates = _large_children(parent)
        copies = Counter(map(self.structure, candidates))
        twins = [child for child in candidates if copies[self.structure(child)] > 1]
        return twins if isinstance(parent, LISTS) else [child for child in twins if not self._has_a_stack(child)]

    def outermost(self, parent: nn.Module) -> Iterator[nn.Module]:
        # A function calls its models itself, so one that is wrapped in the holder would never run.
        twins = [] if isinstance(parent, Holder) else self.twins_in(parent)
        is_list = isinstance(parent, nn.ModuleList | nn.Sequential)
        for child in parent.children():
            is_member = is_list and has_weights(child) and not isinstance(child, nn.ModuleList)
            if child in twins or (is_member and (twins or _is_stack(parent) or not self.holds_blocks(child))):
                yield child
            else:
                yield from self.outermost(child)

    def _structure(self, module: nn.Module) -> tuple[object, ...]:
        own = tuple((name, weight.shape, weight.dtype) for name, weight in module.named_parameters(recurse=False))
        return type(module), own, tuple((name, self.structure(child)) for name, child in module.named_children())

    def _has_a_stack(self, module: nn.Module) -> bool:
        return any(isinstance(each, LISTS) and self.twins_in(each) for each in module.modules())

    def _holds_blocks(self, module: nn.Module) -> bool:
        return _is_stack(module) or bool(self.twins_in(module)) or any(map(self.holds_blocks, module.children()))


def blocks_of(model: object) -> list[nn.Module]:
    """The outermost modules that repeat, and the other layers with weights in the model's lists."""
    return list(BlockFinder().outermost(model)) if isinstance(model, nn.Module) else []


def heads_of(model: nn.Module) -> list[nn.Linear]:
    """The linear layers outside the blocks that give a logit for each token of a vocabulary."""
    # In a Sequential, the table and the head are themselves listed as blocks.
    in_blocks = {module for block in blocks_of(model) for module in block.modules() if module is not block}
    outside: list[Any] = [module for module in model.modules() if module not in in_blocks]
    tables = [each for each in outside if isinstance(each, nn.Embedding) and each.num_embeddings > each.embedding_dim]
    named = {getattr(module, "lm_head", None) for module in outside}
    sizes = {table.num_embeddings for table in tables}
    return [each for each in outside if is_linear(each) and (each in named or each.out_features in sizes)]


def is_linear(module: nn.Module) -> bool:
    """FSDP2 gives a module a subclass."""
    return type(module).forward is nn.Linear.forward


def checkpoint_blocks(model: object, *, selective: bool = False) -> None:
    blocks = blocks_of(model)
    if not blocks:
        raise InputError("workload.checkpointing needs a module whose layers are in a ModuleList or Sequential.")
    # A model that was made at import comes back from every build.
    bare = {block for block in blocks if not isinstance(block, autograd.CheckpointWrapper)}
    wrap = partial(autograd.checkpoint_wrapper, **({"context_fn": _selective_contexts} if selective else {}))
    autograd.apply_checkpointing(model, wrap, bare.__contains__)


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_selective_policy)


def _selective_policy(context: object, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _is_kept(op) else CheckpointPolicy.PREFER_RECOMPUTE


@cache
def _is_kept(op: Any) -> bool:
    """Compiled code gives a matmul the buffer to write to, and uses that buffer again."""
    return bool(KEPT_BY_SELECTIVE.fullmatch(op.name().partition(".")[0])) and not op.name().endswith("out")


def unwrapped(block: nn.Module) -> nn.Module:
    """What `checkpoint_blocks` has wrapped, or else the block itself."""
    return next(block.children()) if isinstance(block, autograd.CheckpointWrapper) else block


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_stack(module: nn.Module) -> bool:
    """Blocks of one class may differ, as T5's first does, and still share parts."""
    is_long = isinstance(module, nn.ModuleList) and len(_large_children(module)) > 1
    return is_long and len(set(map(type, module.children()))) == 1


def _large_children(parent: nn.Module) -> list[nn.Module]:
    """A pair of norms or a stack of linear layers is too small to count as repeating."""
    in_list = isinstance(parent, LISTS)
    return [
        child
        for child in parent.children()
        if has_weights(child)
        and not isinstance(child, CONTAINERS)
        and (any(map(has_weights, child.children())) or (in_list and not _is_torch_layer(child)))
    ]


def _is_torch_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")
