import re

import numpy as np
import pytest
import torch
from core.toy import TOY, toy

from topkern._core.checks import FP8, Shapes, check_range
from topkern._fp8 import descale_of, require_scale

pytestmark = pytest.mark.usefixtures("kernels")
X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"x": None}, TypeError, "x must be a tensor, got NoneType"),
        ({"x": [[1.0]]}, TypeError, "x must be a tensor, got list"),
        ({"x": X.numpy()}, TypeError, "x must be a tensor, got ndarray"),
        ({"x": X.to_sparse()}, TypeError, "x must be a dense tensor, got torch.sparse_coo"),
        ({"x": X.double()}, TypeError, "x must be bfloat16 or float16 or float32, got float64"),
        ({"x": X[0]}, ValueError, "x must have shape [rows, columns], got [4]"),
        ({"bias": X[:, 0]}, ValueError, "bias must have shape [columns] with columns = 4 as in x, got [2]"),
        ({"bias": X[0].to("meta")}, ValueError, "bias must be on cpu like x, got meta"),
        ({"shift": 1.0}, TypeError, "shift must be an int, got float"),
        ({"shift": True}, TypeError, "shift must be an int, got bool"),
        ({"shift": torch.tensor(1)}, TypeError, "shift must be an int, got Tensor"),
        ({"gain": "1"}, TypeError, "gain must be a number, got str"),
        ({"gain": float("nan")}, ValueError, "gain must be finite in FP32, got nan"),
        ({"flag": 0}, TypeError, "flag must be a bool, got int"),
        ({"kind": b"a"}, TypeError, "kind must be a str, got bytes"),
        ({"scale": [0.5]}, TypeError, "scale must be a number or a tensor, got list"),
        ({"scale": float("inf")}, ValueError, "scale must be finite in FP32, got inf"),
        ({"scale": torch.ones(2)}, ValueError, "scale must have one element, got shape [2]"),
        ({"scale": torch.tensor(1)}, TypeError, "scale must be bfloat16 or float16 or float32 or float64, got int64"),
        ({"out": torch.zeros(4, 2)}, ValueError, "out must have shape [2, 4], got [4, 2]"),
        ({"out": X.half()}, TypeError, "out must be float32, got float16"),
        ({"out": X.to("meta")}, ValueError, "out must be on cpu like x, got meta"),
        ({"out": torch.zeros(4).expand(2, 4)}, ValueError, "out is written, so its elements must not share memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named_and_nothing_runs(kernels, wrong, error, message):
    toy(X)  # a plan for values that compare equal, such as 1 and True, must not admit these
    with pytest.raises(error, match=re.escape(message)):
        toy(**{"x": X, **wrong})
    assert len(kernels.torch.runs) == 1


def test_a_kernel_gets_python_s_numbers_on_every_call(kernels):
    for _ in range(2):
        toy(X, shift=np.int64(3), gain=2, flag=np.bool_(True), kind="a")
    for args in kernels.torch.runs:
        assert [(type(value), value) for value in (args.shift, args.gain, args.flag, args.kind)] == [
            (int, 3),
            (float, 2),
            (bool, True),
            (str, "a"),
        ]


@pytest.mark.parametrize(
    "scale",
    [0.1, np.float64(0.1), np.float32(0.1), torch.tensor(0.1), torch.tensor([0.1])],
    ids=["float", "float64", "float32", "scalar", "vector"],
)
def test_a_scale_gives_the_same_bits_however_it_comes(kernels, scale):
    x = torch.linspace(1, 2, 8).view(2, 4)
    assert torch.equal(toy(x, scale=scale), x * torch.tensor(0.1))
    assert float(kernels.torch.runs[0].scale) == float(np.float32(0.1))


def test_a_host_scale_beside_another_device_is_read_anew_at_each_call():
    x, scale = X.to("meta"), torch.tensor([0.1], dtype=torch.float64)
    seen = []
    for _ in range(2):
        seen.append(TOY.run(x, None, scale, 1, 1.0, 1.0, False, None, None).scale)
        scale *= 2
    assert seen == [float(np.float32(0.1)), float(np.float32(0.2))]


def test_a_scale_counts_only_beside_fp8():
    assert (descale_of(X, 0.5), descale_of(X.to(FP8), 0.5), descale_of(X, "half")) == (None, 0.5, "half")
    require_scale("q_scale", None, "q", X)
    with pytest.raises(ValueError, match="q_scale is required because q is FP8"):
        require_scale("q_scale", None, "q", X.to(FP8))


def test_literal_sizes_and_ranges():
    Shapes().check("summaries", X, "2 d", (torch.float32,))
    with pytest.raises(ValueError, match=re.escape("summaries must have shape [n, 2], got [2, 4]")):
        Shapes().check("summaries", X, "n 2", (torch.float32,))
    with pytest.raises(ValueError, match="k must be at least 1, got 0"):
        check_range("k", 0, 1)
    with pytest.raises(ValueError, match="k must be at most 2147483647, got 2147483648"):
        check_range("k", 2**31, 1)
