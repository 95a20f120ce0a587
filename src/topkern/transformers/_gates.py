"""Which of `fused_moe`'s activations a module of experts computes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern.transformers._replacement import own_forward

_OAI_SLOPE = 1.702
_SETTINGS = ("_apply_gate", "act_fn", "limit", "swiglu_limit", "alpha", "swiglu_alpha", "gate_softcap", "up_softcap")


class Gate(NamedTuple):
    """Its fields are arguments of `fused_moe`."""

    activation: str
    swiglu_limit: float | None
    interleaved: bool
    gate_cap: float | None = None
    up_cap: float | None = None

    def apply(self, gate_up: Tensor) -> Tensor:
        gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if self.interleaved else gate_up.chunk(2, -1)
        if (limit := self.swiglu_limit) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        if self.activation == "swiglu_oai":
            return gate * (_OAI_SLOPE * gate).sigmoid() * (up + 1)
        if self.gate_cap and self.up_cap:
            capped = [cap * (x / cap).tanh() for x, cap in ((gate, self.gate_cap), (up, self.up_cap))]
            return capped[0] * gate.sigmoid() * capped[1]
        return torch.nn.functional.silu(gate) * up

    def describe(self) -> list[str]:
        """What differs from plain SwiGLU."""
        words = [] if self.activation == "swiglu" else [self.activation]
        return words + ([] if self.swiglu_limit is None else [f"clamped at {self.swiglu_limit:g}"])


def find_gate(module: Any) -> Gate | None:
    """By trying them: models spell their clamps, soft caps and activations in too many ways to read them off."""
    if isinstance(known := getattr(module, "gate_function", None), Gate):
        return known
    limit, interleaved = _size(module, "limit") or _size(module, "swiglu_limit"), not module.is_concatenated
    gates = [Gate("swiglu", limit, interleaved), Gate("swiglu_oai", limit, interleaved)]
    if all(caps := [_size(module, "gate_softcap"), _size(module, "up_softcap")]):
        gates.append(Gate("situ", limit, interleaved, *caps))
    device = "cpu" if module.down_proj.is_meta else module.down_proj.device
    sizes = torch.tensor([0.3, 1.0, 2.5, 6.0, 40.0, 1e4], dtype=torch.float32, device=device)
    probe = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).view(-1, 4)
    probe = torch.cat([probe, probe[:, [0, 2, 1, 3]]])  # so that each gate meets each up value in either layout
    try:
        actual = module._apply_gate(probe.clone()).float()
    except (AttributeError, RuntimeError, TypeError, ValueError):  # it depends on the model's own sizes
        return None
    if actual.shape != (len(probe), 2):
        return None
    return next((gate for gate in gates if torch.allclose(actual, gate.apply(probe), rtol=1e-5, atol=1e-8)), None)


def gate_settings(module: Any) -> list[Any]:
    """What `find_gate`'s answer rests on, cheap enough to compare at every step."""
    settings = [getattr(type(module), "_apply_gate", None), *map(vars(module).get, _SETTINGS)]
    for part in module._modules.values():
        settings += part, own_forward(part) or type(part).forward
    return settings


def _size(module: Any, name: str) -> float | None:
    value = getattr(module, name, None)
    value = getattr(value, "softcap", value)  # Inkling's caps are modules
    return float(value) if isinstance(value, int | float) and 0 < value < torch.inf else None
