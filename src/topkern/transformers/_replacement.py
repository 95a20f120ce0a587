"""What `patch` and each kind of replacement agree on.

A kind is a Python module with three functions, listed in `_patch.KINDS`:

    concerns(module) -> bool                   whether the report should speak of this nn.Module at all
    why_not(module, options) -> str | None     a reason to leave it as it is
    install(module, options) -> Replacement

A replacement changes its own nn.Module only, never a config or a class, which other models may share.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_FORWARDS = ("_old_forward", "forward")  # accelerate's device hooks wrap the first


@dataclass(frozen=True)
class Options:
    """The checked arguments of `patch`."""

    quest_budget: int | None
    fp8_experts: bool
    selection: str = "tokens"


class Replacement(Protocol):
    """Lives on the module that it changed, so it is copied and pickled with the model."""

    description: str

    def remove(self, module: nn.Module) -> None:
        """Put the module back as it was."""


class NewForward:
    """Puts a subclass's `forward` in place of one module's, inside any hook that moves its inputs or weights."""

    forward: Any

    def __init__(self, module: nn.Module) -> None:
        name = next((name for name in _FORWARDS if name in vars(module)), "forward")
        self.module: Any = module
        self.displaced = vars(module).get(name)
        vars(module)[name] = self.forward

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.displaced is not None:
            return self.displaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def remove(self, module: nn.Module) -> None:
        for name in _FORWARDS:
            if vars(module).get(name) == self.forward:
                if self.displaced is None and name == "forward":
                    del vars(module)[name]
                else:
                    vars(module)[name] = self.displaced or type(module).forward.__get__(module)


def needs_gradient(module: nn.Module, *inputs: Tensor) -> bool:
    """The kernels compute none."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *module.parameters()))


def is_transformed() -> bool:
    """Whether torch.func, forward-mode gradients or torch.jit.trace follow the operators. None sees into a kernel."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate brings the weights in only while the module itself runs."""
    hook = getattr(module, "_hf_hook", None)
    return any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))


def why_not_plain(module: nn.Module) -> str | None:
    for weight in module.parameters():
        if type(weight) is not nn.Parameter:
            return f"its weights are sharded or quantised as {type(weight).__name__}"
        if weight.dtype == torch.float64:
            return "the kernels do not take float64"
    return None
