"""Lay out a CANN installation that the real torch_npu and triton-ascend accept, with no chip behind it."""

import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

from elftools.elf.elffile import ELFFile

HERE = Path(__file__).parent
CANN_VERSION = "9.1.0"
HEADERS = "torch_npu/include/third_party/acl/inc"
CANN_LIBRARY = re.compile(r"lib(hccl|ascend|acl|ge_runner|graph|fmk_parser)\w*\.so")
LOADED_BY_NAME = ("opapi", "nnopbase", "msprofiler", "ms_tools_ext", "ascend_hal", "runtime")
IMPORTED_CALL = re.compile(r"acl|rt[A-Z]|Hccl|Msprof")
CALL_IN_A_STRING = re.compile(rb"\0((?:acl(?:rt|nn|op|mdl|prof|[A-Z])|mstx[A-Z]|Hccl[A-Z])\w+)(?=\0)")
CALL_IN_A_HEADER = re.compile(r"\b((?:rt|Msprof)[A-Z]\w+)\(")
# torch_npu can do without these, and would trust the structures that they fill in.
LEFT_OUT = (
    "HcclGetCommName",
    "aclGetCannAttribute",
    "aclprofGetSupportedFeatures",
    "aclrtDeviceGetUuid",
    "aclrtGetDeviceInfo",
    "aclrtGetErrorVerbose",
    "aclrtGetMemUsageInfo",
    "aclrtMemcpyBatch",
    "aclrtPointerGetAttributes",
)


def wanted_by(torch_npu):
    """The CANN libraries and calls that torch_npu links against or looks up."""
    libraries = {f"lib{name}.so" for name in LOADED_BY_NAME}
    looked_up = map(bytes.decode, CALL_IN_A_STRING.findall((torch_npu / "lib/libtorch_npu.so").read_bytes()))
    calls = {call for call in looked_up if not call.startswith(LEFT_OUT)}
    for path in [*torch_npu.glob("_C*.so"), *torch_npu.glob("lib/*.so")]:
        if "atb" in path.name:
            continue
        with path.open("rb") as file:
            elf = ELFFile(file)
            needed = (tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED"))
            libraries.update(filter(CANN_LIBRARY.fullmatch, needed))
            symbols = elf.get_section_by_name(".dynsym").iter_symbols()
            calls.update(filter(IMPORTED_CALL.match, (s.name for s in symbols if s["st_shndx"] == "SHN_UNDEF")))
    return libraries, calls


def weak_definitions(calls):
    kernels = {call.removesuffix("GetWorkspaceSize") for call in calls if call.startswith("aclnn")}
    results = {call: "(long)launch" if re.match(r"acl(op|prof)?Create", call) else "0" for call in calls}
    for kernel in kernels:
        results |= {kernel: "launch(__func__)", f"{kernel}GetWorkspaceSize": "0"}
    lines = (f"__attribute__((weak)) long {call}() {{ return {result}; }}" for call, result in sorted(results.items()))
    return "\n".join(["int launch(const char *);", *lines])


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def build(site, site_with_headers, home):
    for folder in ("lib64", "opp", "runtime", "compiler"):
        (home / folder).mkdir(parents=True)
    libraries, calls = wanted_by(site / "torch_npu")
    # triton-ascend's launcher needs it, and an older torch_npu does not.
    calls.add("aclrtMemsetAsync")
    for header in (HERE / "rt.h", site_with_headers / HEADERS / "profiling/aprof_pub.h"):
        calls.update(CALL_IN_A_HEADER.findall(header.read_text()))
    write(home / "calls.c", weak_definitions(calls))
    write(home / "empty.c", "")
    for output, sources in (("lib64/libcann.so", [HERE / "cann.c", "calls.c"]), ("empty.so", ["empty.c"])):
        subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", output, *sources], cwd=home, check=True)
    # The loader maps one file once, whatever its name, so all the libraries share their state.
    for library in libraries:
        (home / "lib64" / library).symlink_to("libcann.so")

    write(home / f"{platform.machine()}-linux/ascend_toolkit_install.info", f"version={CANN_VERSION}\n")
    (home / "include").symlink_to(site / HEADERS)
    write(home / "pkg_inc/runtime/runtime/rt.h", (HERE / "rt.h").read_text())
    (home / "pkg_inc/profiling").symlink_to(site_with_headers / HEADERS / "profiling")

    # triton-ascend 3.6 compiles down to LLVM IR by itself, and 3.2 to MLIR. The steps to device code are CANN's.
    last_step = f"""#!/bin/sh
for argument; do
    case "$previous:$argument" in
        :-print-targets) echo hiipu64 ;;
        -o:*) cp {shlex.quote(str(home / "empty.so"))} "$argument" ;;
    esac
    previous=$argument
done
"""
    for program in ("bisheng", "ld.lld"):
        write(home / "bin" / program, last_step, 0o755)
    # triton-ascend 3.6 prefers its own program of this name.
    from_mlir = f"""#!/bin/sh
for output; do :; done
[ "$output" = --help ] || cp {shlex.quote(str(home / "empty.so"))} "$output"_reloc.o
"""
    write(home / "bin/bishengir-compile", from_mlir, 0o755)
    # torch_npu looks for the script from the program's own path.
    script = home / "tools/profiler/profiler_tool/analysis/msprof/msprof.py"
    write(script, "#!/usr/bin/env python3\n" + (HERE / "msprof.py").read_text(), 0o755)
    (home / "bin/msprof").symlink_to(script)


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
