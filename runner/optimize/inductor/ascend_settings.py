"""The typed keys of `inductor.ascend`, each with the place where torch_npu keeps it. None leaves a key alone."""

# ruff: noqa: RUF009
import re
from dataclasses import dataclass, field, fields
from typing import Any

from runner.errors import InputError, require_choice, require_range

CORE_LIMIT = "NPU_DEVICE_LIMIT"
TOLERANCE_PART = re.compile(r"\s*(rtol|atol)\s*=\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*", re.IGNORECASE)
LARGEST = 2**40


@dataclass(frozen=True)
class Place:
    attributes: tuple[str, ...]
    """In `torch_npu._inductor.config`. Releases differ; the first that exists is used."""
    variable: str | None = None
    option: str | None = None
    """Of torch's own."""
    at_import: bool = False
    """The import acts on it, so assigning it afterwards would change the record and not the compiler."""
    default: Any = False
    """What torch_npu takes while the variable is unset."""
    choices: tuple[str, ...] = ()
    limits: tuple[float, float] = (0, LARGEST)


def at(*attributes: str, **place: Any) -> Any:
    return field(default=None, metadata={"place": Place(attributes, **place)})


def at_import(attribute: str, variable: str, **place: Any) -> Any:
    return at(attribute, variable=variable, at_import=True, **place)


@dataclass
class AscendSettings:
    unique_kernel_names: bool | None = at(option="triton.unique_kernel_names")
    allow_buffer_reuse: bool | None = at(option="allow_buffer_reuse")
    trace: bool | None = at(option="trace.enabled")
    fallback_random: bool | None = at(option="fallback_random")
    comprehensive_padding: bool | None = at(option="comprehensive_padding")
    inplace_buffers: bool | None = at(variable="ENABLE_INPLACE_BUFFERS", default=True, option="inplace_buffers")

    cube_cores: int | None = at("num_cube_core", at_import=True, limits=(1, 1024))
    vector_cores: int | None = at("num_vector_core", at_import=True, limits=(1, 1024))
    unified_buffer_bytes: int | None = at("ub_size", limits=(1024, LARGEST))
    block_bytes: int | None = at("npu_block", limits=(1, LARGEST))
    simt_warp_stack_bytes: int | None = at("simt_default_warp_stacksize", limits=(1, LARGEST))

    indirect_memory_mode: str | None = at_import(
        "inductor_indirect_memory_mode",
        "INDUCTOR_INDIRECT_MEMORY_MODE",
        choices=("fallback", "simt_template", "simt_only", "simd_simt_mix"),
    )
    store_in_cat: bool | None = at("use_store_in_cat", variable="USE_STORE_IN_CAT")
    largest_cat_per_kernel: int | None = at("max_cat_size_in_per_kernel", limits=(1, LARGEST))
    concat_kernel: bool | None = at("lowering_cat_with_concat_kernel")
    nddma: bool | None = at("nddma_switch", variable="TORCHINDUCTOR_NDDMA")

    check_accuracy: bool | None = at_import("check_accuracy", "INDUCTOR_ASCEND_CHECK_ACCURACY")
    auto_fallback: bool | None = at("auto_fallback", variable="INDUCTOR_ASCEND_AUTO_FALLBACK", default=True)
    fallback_warning: bool | None = at("fallback_warning", variable="INDUCTOR_ASCEND_FALLBACK_WARNING")
    dump_fx_graph: bool | None = at_import("dump_fx_graph", "INDUCTOR_ASCEND_DUMP_FX_GRAPH")
    fx_graph_folder: str | None = at("traced_fx_graph_cache", variable="INDUCTOR_ASCEND_FX_GRAPH_CACHE", default=None)
    force_fallback_kernel_id: Any = at("force_fallback_kernel_id")
    """`all`, or a list of kernel numbers."""

    rtol_fp32: float | None = at("acc_comp_tol.float32.rtol")
    rtol_fp16: float | None = at("acc_comp_tol.float16.rtol")
    rtol_bf16: float | None = at("acc_comp_tol.bfloat16.rtol")
    rtol_default: float | None = at("acc_comp_tol.default.rtol")
    atol: float | None = at("acc_comp_tol.*.atol")
    tolerance: str | None = at(variable="INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL", default=None)
    """`rtol=1e-6,atol=1e-5`: for every dtype, in place of the five keys above."""

    aoti_debug_kernel: bool | None = at_import("aot_inductor.debug_kernel", "AOTI_ASCEND_DEBUG_KERNEL")
    aoti_repro_folder: str | None = at(
        "aot_inductor.repro_tensor_path", variable="AOTI_ASCEND_REPRO_TENSOR_PATH", default="aoti_repro_tensors"
    )
    aoti_cpp_folder: str | None = at(
        "aot_inductor.dump_path_cpp", variable="AOTI_ASCEND_DUMP_PATH_CPP", default="aoti_dump_cpp"
    )
    aoti_python_folder: str | None = at(
        "aot_inductor.dump_path_py", variable="AOTI_DUMP_PATH_PY", default="aoti_dump_py"
    )

    catlass_folder: str | None = at_import("catlass.catlass_dir", "TORCHINDUCTOR_NPU_CATLASS_DIR", default=None)
    catlass_ops: list[str] | None = at(
        "catlass.catlass_enabled_ops", variable="TORCHINDUCTOR_CATLASS_ENABLED_OPS", default=["mm", "addmm", "bmm"]
    )
    catlass_most_configs: int | None = at("catlass.catlass_max_profiling_configs", limits=(1, LARGEST))
    catlass_least_gemm_size: int | None = at("catlass.catlass_backend_min_gemm_size")
    catlass_ignore_in_standard_mm: bool | None = at("catlass.catlass_ignore_gemm_in_standard_mm")
    catlass_epilogue_fusion: bool | None = at(
        "catlass.catlass_epilogue_fusion_enable", variable="CATLASS_EPILOGUE_FUSION"
    )
    catlass_bench_by_profiling: bool | None = at(
        "catlass.catlass_bench_use_profiling", variable="TORCHINDUCTOR_PROFILE_WITH_DO_BENCH_USING_PROFILING"
    )
    catlass_debug_info: bool | None = at("catlass.enable_debug_info")
    catlass_test_runner: bool | None = at(
        "catlass.generate_test_runner", variable="INDUCTOR_NPU_BACKEND_GENERATE_TEST_RUNNER_CODE"
    )

    aggressive_autotune: bool | None = at("aggresive_autotune", variable="INDUCTOR_ASCEND_AGGRESSIVE_AUTOTUNE")
    fast_autotune: bool | None = at_import("fasta_autotune", "FASTAUTOTUNE")
    fast_autotune_method: str | None = at_import(
        "fasta_autotune_method", "AUTOTUNE_METHOD", default="Expert", choices=("Expert", "SampleStack")
    )
    print_ub_bits: bool | None = at(variable="ENABLE_PRINT_UB_BITS")
    precompile_threads: int | None = at(
        "precompile_thread_num",
        "max_precompiled_thread_num",
        variable="TORCHNPU_PRECOMPILE_THREADS",
        default=None,
        limits=(1, 4096),
    )
    cost_model: bool | None = at("enable_costmodel_prefilter", variable="INDUCTOR_ASCEND_ENABLE_COSTMODEL")
    cost_model_ratio: float | None = at(
        "costmodel_ratio", variable="INDUCTOR_ASCEND_COSTMODEL_RATIO", default=0.25, limits=(1e-6, 1)
    )
    group_autotune: bool | None = at(
        "enable_symbolic_shape_group_autotune", variable="INDUCTOR_ASCEND_SYMBOLIC_GROUP_AUTOTUNE"
    )

    welford: bool | None = at("enable_welford", variable="TORCHINDUCTOR_ENABLE_WELFORD")
    layernorm_v4: bool | None = at("enable_layernorm_v4", variable="TORCHINDUCTOR_ENABLE_LAYERNORM_V4")
    fast_gelu: bool | None = at_import("enable_fast_gelu", "TORCHINDUCTOR_ENABLE_FAST_GELU")
    fast_launch: bool | None = at_import("enable_fast_launch", "TORCHINDUCTOR_NPU_FAST_LAUNCH")
    matmul_triton: bool | None = at_import("enable_matmul_triton", "TORCHINDUCTOR_ENABLE_MATMUL_TRITON")
    fused_matmul_relu: bool | None = at_import("enable_fused_matmul_relu", "TORCHINDUCTOR_ENABLE_FUSED_MATMUL_RELU")
    multi_slice_concat: bool | None = at_import("enable_multi_slice_concat", "TORCHINDUCTOR_ENABLE_MULTI_SLICE_CONCAT")
    grad_matmul_transpose: bool | None = at_import(
        "enable_grad_matmul_transpose_opt", "TORCHINDUCTOR_ENABLE_GRAD_MATMUL_TRANSPOSE_OPT"
    )
    grouped_matmul_fusion: bool | None = at_import(
        "enable_grouped_matmul_fusion", "TORCHINDUCTOR_ENABLE_GROUPED_MATMUL_FUSION"
    )
    embedding_lowering: bool | None = at_import(
        "allow_embedding_lowering", "TORCHINDUCTOR_ENABLE_EMBEDDING_LOWERING", default=True
    )
    embedding_backward_lowering: bool | None = at_import(
        "allow_embedding_dense_backward_lowering", "TORCHINDUCTOR_ENABLE_EMBEDDING_DENSE_BACKWARD_LOWERING"
    )
    fallback_list: str | None = at_import("enable_full_lowering_fallback", "NPU_INDUCTOR_FALLBACK_LIST", default="")

    backend: str | None = at(
        variable="TORCHINDUCTOR_NPU_BACKEND",
        default="default",
        choices=("default", "triton_experimental", "dvm", "ascendc", "mlir"),
    )
    static_mode: bool | None = at("inductor_static_mode", variable="INDUCTOR_STATIC_MODE")
    npu_indexing: bool | None = at("enable_npu_indexing")
    log_level: str | None = at(
        "log.level",
        variable="INDUCTOR_ASCEND_LOG_LEVEL",
        default="WARNING",
        choices=("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"),
    )
    skip_graph_cpu_input_check: bool | None = at("npugraph_trees.disable_cpu_input_check")

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            setattr(self, name, checked(name, value, f"inductor.ascend.{name}"))
        if (self.cube_cores is None) != (self.vector_cores is None):
            raise InputError("inductor.ascend.cube_cores and vector_cores limit the chip together. Set both.")
        for cause, effect in IMPLIED:
            if getattr(self, cause) and getattr(self, effect) is False:
                raise InputError(f"inductor.ascend.{cause} needs {effect}. Leave {effect} unset or make it true.")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


PLACES: dict[str, Place] = {key.name: key.metadata["place"] for key in fields(AscendSettings)}
TYPES = {key.name: key.type for key in fields(AscendSettings)}
IMPLIED = (
    ("check_accuracy", "dump_fx_graph"),
    ("aoti_debug_kernel", "dump_fx_graph"),
    ("fast_autotune", "print_ub_bits"),
)


def checked(name: str, value: Any, typed_as: str) -> Any:
    place = PLACES[name]
    if place.choices:
        value = next((choice for choice in place.choices if choice.lower() == value.lower()), value)
        require_choice(typed_as, value, place.choices)
    elif name == "tolerance":
        parse_tolerance(value, typed_as)
    elif name == "force_fallback_kernel_id":
        if value != "all" and not (isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)):
            raise InputError(f"{typed_as} is `all` or a list of kernel numbers such as [1,2], not {value!r}.")
    elif type(value) in (int, float):
        require_range(typed_as, value, *place.limits)
    return value


def parse_tolerance(text: str, typed_as: str) -> dict[str, float]:
    matches = [TOLERANCE_PART.fullmatch(part) for part in text.split(",") if part.strip()]
    if not matches or not all(matches):
        raise InputError(f"{typed_as} must read like 'rtol=1e-6,atol=1e-5', not '{text}'.")
    return {match[1].lower(): float(match[2]) for match in matches if match}


def core_limit(settings: AscendSettings | None) -> dict[str, str | None]:
    """torch_npu reads this one when it first opens the device."""
    if settings is None or settings.cube_cores is None:
        return {}
    return {CORE_LIMIT: f"{settings.cube_cores},{settings.vector_cores}"}
