"""The formats of quantised weights: ours, and those that a transformers config may name."""

from dataclasses import dataclass, replace
from typing import Any

from runner.errors import InputError

GROUPS = (128, 64, 32)
HEAD = "lm_head"
UNQUANTISE = "workload.config.quantization_config=null"


@dataclass(frozen=True)
class WeightFormat:
    name: str
    width: int
    """Bits of one weight, without its scale."""
    group: int | None = None
    """How many weights share a scale. None is a row."""
    scale_bits: int = 16
    """Of the scale and the zero point of one group."""
    math: str | None = None
    """The format of the matmuls, where the activations are quantised too."""
    left: tuple[str, ...] = ()
    """Patterns of the modules that stay as they are, as in transformers' `modules_to_not_convert`."""
    only_experts: bool = False

    @property
    def bits(self) -> float:
        """A weight with its share of the scales. Rows count only once `for_rows` has said how long they are."""
        return self.width + (self.scale_bits / self.group if self.group else 0)

    @property
    def nearest(self) -> "WeightFormat":
        """Of the formats that we can run."""
        return RUNNABLE["w8a8" if self.math and self.width > 4 else "w8" if self.width > 4 else "w4"]

    def for_rows(self, length: int) -> "WeightFormat":
        """Our groups shrink until they divide a row."""
        fitting = (group for group in GROUPS if length % group == 0 and self is RUNNABLE["w4"])
        return replace(self, group=next(fitting, self.group or length))


RUNNABLE = {
    "w8": WeightFormat("w8", 8),
    "w8a8": WeightFormat("w8a8", 8, math="int8"),
    "w4": WeightFormat("w4", 4, GROUPS[0], scale_bits=32),
}


def named_format(config: Any) -> WeightFormat:
    """From the `quantization_config` of a config.json. Each is sized as its checkpoints store it."""
    method = str(config.get("quant_method")).lower() if isinstance(config, dict) else None
    if method not in READERS:
        raise InputError(
            f"This config's quantization_config names {method or 'no method'}, and we know {', '.join(READERS)}. "
            f"Add {UNQUANTISE}, with dtype=w4, w8 or w8a8 for a format like it."
        )
    try:
        found = READERS[method](config)
        left = [config.get(key) or [] for key in ("modules_to_not_convert", "ignored_layers", "ignore")]
        heads = () if config.get(HEAD) or method == "compressed-tensors" else (HEAD,)
        if not 1 <= found.width <= 8:
            raise ValueError(f"{found.width} bits a weight")
        return replace(found, left=(*heads, *(str(name) for names in left for name in names)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"This config's quantization_config is not valid ({error}). Add {UNQUANTISE}.") from error


def _group(size: Any) -> int | None:
    return int(size) if size and int(size) > 0 else None


def _integers(config: dict[str, Any]) -> WeightFormat:
    """AWQ and GPTQ keep an fp16 scale and a packed zero point for each group."""
    width = int(config.get("bits", 4))
    return WeightFormat(config["quant_method"].lower(), width, _group(config.get("group_size", 128)), 16 + width)


def _fp8(config: dict[str, Any]) -> WeightFormat:
    """An fp32 scale for each block, or else for each row at the most."""
    rows, columns = config.get("weight_block_size") or (0, 0)
    return WeightFormat("fp8", 8, _group(rows * columns), 32, "fp8")


def _compressed(config: dict[str, Any]) -> WeightFormat:
    """llm-compressor's. Of several schemes, the first stands for all."""
    scheme, *_ = config["config_groups"].values()
    weights, inputs = scheme["weights"], scheme.get("input_activations") or {}
    width, kind = int(weights["num_bits"]), "fp" if weights.get("type") == "float" else "int"
    rows, columns = weights.get("block_structure") or (1, weights.get("group_size") or 0)
    scale_bits = 8 if (kind, width) == ("fp", 4) else 16 + (0 if weights.get("symmetric", True) else width)
    math = f"{'fp' if inputs.get('type') == 'float' else 'int'}{int(inputs['num_bits'])}" if inputs else None
    return WeightFormat(f"compressed-tensors {kind}{width}", width, _group(rows * columns), scale_bits, math)


READERS = {
    "awq": _integers,
    "gptq": _integers,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    # The OCP's microscaling format has an 8-bit scale for 32 numbers. transformers applies it to experts alone.
    "mxfp4": lambda _: WeightFormat("mxfp4", 4, 32, 8, only_experts=True),
    "compressed-tensors": _compressed,
}
