"""Device functions for what follows a product's sums: factors, biases and the activation. P is a `Product`."""

import triton
import triton.language as tl


@triton.jit
def _of_expert(value, expert: tl.tensor):
    if isinstance(value, tl.tensor) and value.dtype.is_ptr():
        return tl.load(value + expert)
    else:
        return tl.cast(value, tl.float32)


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr):
    """CAP * tanh(x / CAP). Near zero the exponential would cancel, so a series takes over."""
    z = x * (1 / CAP)
    series = x + x * (z * z) * (z * z * (2 / 15) - 1 / 3)
    return tl.where(tl.abs(z) < 0.125, series, CAP - 2 * CAP / (tl.exp(2 * z) + 1))


@triton.jit
def shape_inputs(gate: tl.tensor, up: tl.tensor, expert: tl.tensor, alpha, beta, limit, P: tl.constexpr):
    """(a, b, c) such that the activation is a * sigmoid(b) * c. Each option is None, a number or a pointer."""
    if limit is not None:
        most = _of_expert(limit, expert)
        gate = tl.minimum(gate, most, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, most, tl.PropagateNan.ALL), -most, tl.PropagateNan.ALL)
    if beta is not None:
        up += _of_expert(beta, expert)
    logit = gate
    if alpha is not None:
        logit = gate * _of_expert(alpha, expert)
    if P.gate_cap is not None:
        gate, up = _capped(gate, P.gate_cap), _capped(up, P.up_cap)
    return gate, logit, up


@triton.jit
def _adjusted(
    total: tl.tensor, expert: tl.tensor, channel: tl.tensor, factor_ptr, bias_ptr, P: tl.constexpr, UP: tl.constexpr
):
    PANELS: tl.constexpr = 2 if P.gated else 1
    if factor_ptr is not None:
        total *= tl.load(factor_ptr + expert * PANELS + UP)
    if bias_ptr is not None:
        bias_ptr += tl.cast(expert, tl.int64) * (PANELS * P.n) + (P.up_row if UP else P.gate_row)
        total += tl.load(bias_ptr + channel * P.row_step, channel < P.n, other=0.0).to(tl.float32)
    return total


@triton.jit
def finish(
    first: tl.tensor, second: tl.tensor, expert: tl.tensor, channel: tl.tensor, alpha, beta, limit, factor_ptr,
    bias_ptr, P: tl.constexpr,
):  # fmt: skip
    """The activation of a gated product's two sums, or else the first; each with its factor and its bias."""
    first = _adjusted(first, expert, channel, factor_ptr, bias_ptr, P, 0)
    if P.gated:
        second = _adjusted(second, expert, channel, factor_ptr, bias_ptr, P, 1)
        gate, logit, up = shape_inputs(first, second, expert, alpha, beta, limit, P)
        return gate * tl.sigmoid(logit) * up
    else:
        return first
