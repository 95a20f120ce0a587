"""Build the bundle that `topkern bench --peers DIR` loads, from the peers' wheels on PyPI.

Needs Linux, pip and nvcc 13; no GPU and no PyTorch. Beside the adapters, the bundle holds the peers' own files,
under their licences: keep it out of version control. What is already in the folder is not built again.
"""

import argparse
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
XZ_PRESET = 1  # most of the bundle is compressed GPU code, on which more effort is wasted
# sglang-kernel and sgl-deep-gemm are older than SGLang asks for: these are their builds for torch 2.11.
VERSIONS = {
    "sglang_kernel": "0.4.4", "vllm": "0.35.0", "sglang": "1.0.1", "nvidia_cutlass": "4.2.0.0",
    "sgl_deep_gemm": "0.1.4.post1", "apache_tvm_ffi": "0.1.11", "msgspec": "0.23.0",
}  # fmt: skip
FOR_ONE_PYTHON = ("apache_tvm_ffi", "msgspec")
# A file of the bundle, with the wheel and the member that it is taken from.
COPIES = {
    "sgl_flash_mla.py": ("sglang_kernel", "sgl_kernel/flash_mla.py"),
    "sgl_flashmla_ops.so.xz": ("sglang_kernel", "sgl_kernel/flashmla_ops.abi3.so"),
    "vllm_flashmla.so.xz": ("vllm", "vllm/_flashmla_C.abi3.so"),
}
Q8KV8 = "q8kv8.so"
Q8KV8_HEADERS = {
    "sglang": "sglang/kernels/jit/csrc/sparse_mla_q8kv8_prefill_sm90/",
    "nvidia_cutlass": "cutlass_library/source/include/",
}
NVCC_FLAGS = (  # SGLang's own, then those of a shared library
    "-std=c++20 -O3 -gencode=arch=compute_90a,code=sm_90a --use_fast_math --expt-relaxed-constexpr -DNDEBUG "
    "-DCUTE_USE_PACKED_TUPLE=1 -DCUTLASS_ENABLE_TENSOR_CORE_MMA=1 -shared -Xcompiler=-fPIC,-fvisibility=hidden"
)

SGLANG = "sglang.tar.xz"  # its MoE layer and its top-k, with DeepGEMM and all else that they import
SGLANG_WHEELS = ("sglang", "sglang_kernel", "sgl_deep_gemm", *FOR_ONE_PYTHON)
SGLANG_UNUSED = (
    "sglang-", "sglang/multimodal_gen/", "sglang/test/", "sglang/srt/models/", "sglang/srt/rust_extensions/",
    "triton_kernels/",
)  # fmt: skip
SGLANG_FLAGS = (
    "-std=c++20 -O3 -gencode=arch=compute_90a,code=sm_90a -DSGL_CUDA_ARCH=900 --expt-relaxed-constexpr -shared "
    "-Xcompiler=-fPIC -cudart=shared"
)
FFI_HEADERS = ("container/tensor.h", "dtype.h", "error.h", "extra/c_env_api.h", "function.h")


class Module(NamedTuple):
    """A CUDA module that SGLang would compile on first use, under its name and with its flags."""

    name: str
    source: str
    exports: dict[str, str]  # to a C++ function
    flags: str = ""


def methods(kernel: str, **exports: str) -> dict[str, str]:
    return {export: f"{kernel}::{method}" for export, method in exports.items()}


def quantiser(kind: str, switches: str) -> Module:
    arguments = f"bf16_t, fp8_e4m3_t, 128, {switches}"
    name = f"per_token_group_quant_{arguments.replace(', ', '_')}_{kind.lower()}"
    exports = methods(f"PerTokenGroupQuant{kind}Kernel<{arguments}>", per_token_group_quant="run")
    return Module(name, "gemm/per_token_group_quant.cuh", exports, "--use_fast_math")


ACTIVATIONS = (
    "run_activation", "run_activation_with_rounding", "run_activation_with_rounding_input_inplace",
    "run_activation_filtered", "run_activation_sorted_filtered", "run_unary_activation", "build_silu_rounding_table",
    "run_silu_and_mul_rounded_table_out", "run_silu_and_mul_rounded_table_input_inplace",
)  # fmt: skip
TOPK_ENTRIES = {
    "topk_transform_paged": "transform_paged", "topk_transform_ragged": "transform_ragged", "topk_plan": "plan",
}  # fmt: skip
SGLANG_MODULES = (
    quantiser("Flat", "false, false, true, true, false, true"),
    quantiser("Sorted", "false, false, true, true, false, true"),
    quantiser("Masked", "false, false, false, true, true, true"),
    Module(
        "per_token_quant_fp8_fast_math_bf16_t",
        "gemm/per_token_quant_fp8.cuh",
        {"per_token_quant_fp8": "per_token_quant_fp8<bf16_t>"},
        "--use_fast_math",
    ),
    Module(
        "moe_align_single_cta_int32_t_false_false_false",
        "moe/moe_align_kernel.cu",
        methods("MoeAlignBlockSizeKernel<int32_t, false, false, false>", moe_align_block_size="run_single_cta"),
    ),
    Module(
        "activation_bf16_t_true_true",
        "elementwise/activation.cuh",
        methods("ActivationKernel<bf16_t, true, true>", **{name: name for name in ACTIVATIONS}),
    ),
    Module(
        "dpsk_v4_topk_v2_true_mode1",
        "deepseek_v4/topk_v2.cuh",
        methods("TopKKernel<true>", **TOPK_ENTRIES),
        "-DSGL_TOPK_MODE=1",
    ),
)


def open_wheel(name: str, folder: Path, python: str = THIS_PYTHON) -> zipfile.ZipFile:
    pattern, options = f"{name}-{VERSIONS[name]}-*.whl", []
    if name in FOR_ONE_PYTHON:
        folder, options = folder / f"python{python}", ["--python-version", python]
    if not any(folder.glob(pattern)):
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", str(folder)]
        subprocess.run([*download, *options, f"{name}=={VERSIONS[name]}"], check=True)
    return zipfile.ZipFile(next(folder.glob(pattern)))


def extract(file: str, wheels: Path) -> bytes:
    name, member = COPIES[file]
    with open_wheel(name, wheels) as wheel:
        data = wheel.read(member)
    return lzma.compress(data, preset=XZ_PRESET) if file.endswith(".xz") else data


def compile_q8kv8(wheels: Path, scratch: Path) -> bytes:
    for name, prefix in Q8KV8_HEADERS.items():
        with open_wheel(name, wheels) as wheel:
            wheel.extractall(scratch, [member for member in wheel.namelist() if member.startswith(prefix)])
    (scratch / "sgl_kernel").mkdir()
    shutil.copy(HERE / "q8kv8" / "host_utilities.h", scratch / "sgl_kernel" / "utils.h")
    for unneeded in ("utils.cuh", "runtime.cuh"):
        (scratch / "sgl_kernel" / unneeded).touch()
    includes = [f"-I{scratch / folder}" for folder in ("", *Q8KV8_HEADERS.values())]
    source, library = HERE / "q8kv8" / "entry.cu", scratch / Q8KV8
    subprocess.run(["nvcc", *NVCC_FLAGS.split(), *includes, str(source), "-o", str(library)], check=True)
    return library.read_bytes()


def is_needed(member: str) -> bool:
    if member.startswith(("sglang/", "sgl_kernel/")) and member.endswith(".so"):
        return member == "sgl_kernel/sm90/common_ops.abi3.so"
    return not member.startswith(SGLANG_UNUSED) and not member.endswith("/")


def compile_module(module: Module, site: Path, scratch: Path) -> None:
    jit, ffi, entry = site / "sglang/kernels/jit", site / "tvm_ffi", scratch / f"{module.name}.cu"
    lines = [*(f"#include <tvm/ffi/{header}>" for header in FFI_HEADERS), f'#include "{jit / "csrc" / module.source}"']
    exports = (f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({function}));" for name, function in module.exports.items())
    entry.write_text("\n".join([*lines, "namespace sglang {", *exports, "}", ""]))
    flags = [*SGLANG_FLAGS.split(), *module.flags.split(), f"-I{ffi / 'include'}", f"-I{jit / 'include'}"]
    library = site / "prebuilt" / f"sgl_kernel_jit_{module.name}.so"
    print(f"compiling {module.name}", flush=True)
    subprocess.run(["nvcc", *flags, str(entry), f"-L{ffi / 'lib'}", "-ltvm_ffi", "-o", str(library)], check=True)


def pack_sglang(wheels: Path, scratch: Path, python: str) -> bytes:
    site = scratch / "site"
    (site / "prebuilt").mkdir(parents=True)
    for name in SGLANG_WHEELS:
        with open_wheel(name, wheels, python) as wheel:
            wheel.extractall(site, [member for member in wheel.namelist() if is_needed(member)])
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        list(compilers.map(lambda module: compile_module(module, site, scratch), SGLANG_MODULES))
    with tarfile.open(scratch / SGLANG, "w:xz", preset=XZ_PRESET) as archive:
        archive.add(site, ".")
    return (scratch / SGLANG).read_bytes()


def make(file: str, wheels: Path, scratch: Path, python: str) -> bytes:
    if file in COPIES:
        return extract(file, wheels)
    return compile_q8kv8(wheels, scratch) if file == Q8KV8 else pack_sglang(wheels, scratch, python)


def build(bundle: Path, wheels: Path | None, python: str = THIS_PYTHON) -> None:
    missing = [file for file in (*COPIES, Q8KV8, SGLANG) if not (bundle / file).exists()]
    if {Q8KV8, SGLANG} & set(missing) and shutil.which("nvcc") is None:
        raise OSError("nvcc is not on the PATH; SGLang's kernels need that of CUDA 13")
    bundle.mkdir(parents=True, exist_ok=True)
    shutil.copytree(HERE / "peer_adapters", bundle / "adapters/peer_adapters", dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for file in missing:
            data = make(file, wheels or scratch, scratch, python)
            draft = bundle / f"{file}.part"
            draft.write_bytes(data)
            draft.replace(bundle / file)
            print(f"wrote {bundle / file}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", nargs="?", type=Path, default=HERE.parent / "peers", help="by default, peers/")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="keep the downloaded wheels here, and reuse them")
    parser.add_argument("--python", default=THIS_PYTHON, metavar="X.Y", help="the version that will load the bundle")
    options = parser.parse_args()
    try:
        build(options.bundle, options.wheels, options.python)
    except (OSError, KeyError, subprocess.CalledProcessError, zipfile.BadZipFile) as error:
        sys.exit(f"build_peers: {error}")


if __name__ == "__main__":
    main()
