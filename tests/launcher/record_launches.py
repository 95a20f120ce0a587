"""Make each call twice through the mock driver, and print as JSON what was asked for and what the driver got."""

import ctypes
import json
import re
import struct
from unittest import mock

import torch
import triton
from mock_driver import STREAM, blank_inputs, posing_as_hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import JITFunction

from topkern import _ops, use_backend
from topkern._core.launch import Launch
from topkern._ops.mla.cases import FP8, Decode, Prefill

DESCALES = ("q_scale", "kv_scale")
POINTER = ctypes.POINTER
Observer = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.c_uint, POINTER(ctypes.c_int),
    POINTER(ctypes.c_void_p),
)  # fmt: skip


def calls():
    """name: (back end, case, the scale to pass as a tensor). Cases that are compiled anyway come from the cache."""
    compiled = {case.name: case for case in _ops.compiled()}
    return {
        "decode-triton": ("triton", Decode(lengths=(4096, 70), heads=16, q_dtype=FP8).named(""), "q_scale"),
        "decode-gluon": ("gluon", compiled["DD1-bf16"], None),
        "prefill-triton": ("triton", compiled["SP3-bf16"], None),
        "prefill-gluon": ("gluon", Prefill(queries=3, heads=64, topk=128, q_dtype=FP8).named(""), "kv_scale"),
        "quest": ("triton", compiled["Q2-bf16"], None),
        "topk": ("triton", compiled["topk-resident"], None),
        "moe-gluon": ("gluon", compiled["moe-full-fp8"], None),
        "indexer-prefill": ("gluon", compiled["IX1-fp8"], None),
        "indexer-decode": ("gluon", compiled["IX2-fp8"], None),
        "sparse-decode": ("gluon", compiled["sparse-decode-dsv32-full"], None),
    }


def as_parameters(value, specialised):
    """(PTX type, bytes) of each parameter that an argument should become, worked out without Triton."""
    if isinstance(value, tuple):
        return [parameter for item in value for parameter in as_parameters(item, True)]
    if isinstance(value, torch.Tensor):
        return [("pointer", struct.pack("Q", value.data_ptr()).hex())]
    if isinstance(value, TensorDescriptor):
        sizes = [("32", struct.pack("i", size).hex()) for size in value.shape]
        return [*as_parameters(value.base, True), *sizes, *(("64", struct.pack("q", x).hex()) for x in value.strides)]
    if isinstance(value, float):
        return [("32", struct.pack("f", value).hex())]
    if value is None or isinstance(value, triton.language.constexpr) or (value == 1 and specialised):
        return []
    return [
        ("32", struct.pack("i", value).hex()) if -(2**31) <= value < 2**31 else ("64", struct.pack("q", value).hex())
    ]


def wanted_parameters(launch, leading):
    values = dict(zip(launch.kernel.arg_names, leading, strict=False)) | launch.fixed
    passed = [p for p in launch.kernel.params if not p.is_constexpr]
    own = [parameter for p in passed for parameter in as_parameters(values[p.name], not p.do_not_specialize)]
    return own + 2 * [("pointer", bytes(8).hex())]  # Triton's global and profiling scratch, both unused


class Recorder:
    def __init__(self):
        self.loaded, self.asked, self.launched = {}, [], []

    def on_load(self, module, function, name, files, digest):
        with open(files[f"{name}.ptx"]) as ptx, open(files[f"{name}.json"]) as metadata:
            self.loaded[function] = name, ptx.read(), json.load(metadata)["shared"]

    def on_launch(self, function, sizes, stream, count, attributes, parameters):
        name, ptx, shared_bytes = self.loaded[function]
        entry = re.search(r"\.entry [^)]*\)", ptx)[0]
        entry = re.sub(r"\.align \d+ \.b8", ".u64 .ptr", entry)  # a tensor map, which the mock begins with its address
        declared = re.findall(r"\.param \.[a-z](\d+)( \.ptr)?", entry)
        self.launched.append(
            {
                "function": name,
                "grid": sizes[:3],
                "block": sizes[3:6],
                "shared_bytes": sizes[6],
                "on_current_stream": stream == STREAM,
                "attributes": [attributes[2 * i : 2 * i + 2] for i in range(count)],
                "parameters": [
                    ("pointer" if is_pointer else bits, ctypes.string_at(parameters[i], int(bits) // 8).hex())
                    for i, (bits, is_pointer) in enumerate(declared)
                ],
                "declared_threads": int(re.search(r"\.(?:req|max)ntid (\d+)", ptx)[1]),
                "declared_shared_bytes": shared_bytes,
                "waits": "griddepcontrol.wait" in ptx,
            }
        )

    def call(self, function, inputs):
        self.asked, self.launched = [], []

        def note_and_launch(launch, *leading):
            if 0 not in launch.grid:
                self.asked.append({"grid": launch.grid, "parameters": wanted_parameters(launch, leading)})
            launch.call(*leading)

        with (
            mock.patch.object(Launch, "__call__", note_and_launch),
            mock.patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as look_up,
        ):
            result = function(**inputs)
        results = {f"result {i}": x for i, x in enumerate(result if isinstance(result, tuple) else [result])}
        visible = {name: x for name, x in (inputs | results).items() if torch.is_tensor(x) or name in DESCALES}
        record = {"asked": self.asked, "launched": self.launched, "look_ups": look_up.call_count}
        return record | {"arguments": {name: as_parameters(x, False)[0] for name, x in visible.items()}}, results


def main():
    recorder, records = Recorder(), {}
    triton.knobs.runtime.kernel_load_end_hook.add(recorder.on_load)
    observer = Observer(recorder.on_launch)
    with posing_as_hopper() as library:
        ctypes.c_void_p.in_dll(library, "launch_observer").value = ctypes.cast(observer, ctypes.c_void_p).value
        for name, (backend, case, scale) in calls().items():
            records[name], alive = [], []  # so that the second call's tensors lie elsewhere
            for _ in range(2):
                inputs = blank_inputs(case) | ({scale: torch.ones(1)} if scale else {})
                with use_backend(backend):
                    record, results = recorder.call(case.function, inputs)
                records[name].append(record)
                alive.append((inputs, results))
    print(json.dumps(records))


if __name__ == "__main__":
    main()
