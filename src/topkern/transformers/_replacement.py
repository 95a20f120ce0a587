"""What `patch` and each kind of replacement agree on.

A kind is a Python module with three functions, listed in `_patch.KINDS`:

    concerns(module) -> bool                   whether the report should speak of this nn.Module at all
    why_not(module, options) -> str | None     a reason to leave it as it is
    install(module, options) -> NewForward

A replacement changes its own nn.Module only, never a config or a class, which other models may share.

It stands in only for code that it knows, and asks again at every step: `why_replaced` of the module whose forward it
takes over, and `why_wrapped` of each module that it no longer calls. Otherwise, and whenever `is_differentiated`, the
model's own code runs.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from topkern._core import unstable

_FORWARDS = ("_old_forward", "forward")  # accelerate's device hooks wrap the first
_LIBRARIES = ("torch.", "transformers.", "kernels.", "topkern.")
_STORED_AS = {
    "_attn_implementation": "_attn_implementation_internal",
    "_experts_implementation": "_experts_implementation_internal",
    "output_attentions": "_output_attentions",
}


class Options(NamedTuple):
    """The checked arguments of `patch`."""

    quest_budget: int | None
    fp8_experts: bool
    selection: str
    gets_cache: bool = True  # whether the model that holds this module takes one


class NewForward:
    """Puts a subclass's `serve` in place of one module's forward, inside any hook that moves its inputs or weights.

    It lives on that module, so it is copied and pickled with the model.
    """

    description: str
    serve: Any

    def __init__(self, module: nn.Module) -> None:
        name = next((name for name in _FORWARDS if name in vars(module)), "forward")
        self.module: Any = module
        self.displaced = vars(module).get(name)
        self.class_forward = type(module).forward
        self.is_removed = False  # another's wrapper may go on calling `forward`
        vars(module)[name] = self.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs) if self.why_idle() else self.serve(*args, **kwargs)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def why_idle(self) -> str | None:
        """What has happened since `patch` that makes the model's own code run."""
        if self.is_removed:
            return "it has been unpatched"
        if type(self.module).forward is not self.class_forward:
            return "other code has replaced its class's forward"
        return None

    def remove(self) -> None:
        """Put the module back as it was."""
        module, self.is_removed = self.module, True
        for name in _FORWARDS:
            if vars(module).get(name) == self.forward:
                if self.displaced is None and name == "forward":
                    del vars(module)[name]
                else:
                    vars(module)[name] = self.displaced or type(module).forward.__get__(module)


def setting(config: Any, name: str) -> Any:
    """A config's property, read from where it is stored: `getattr` runs five Python functions for it."""
    if not torch.compiler.is_dynamo_compiling():
        try:
            return object.__getattribute__(config, _STORED_AS[name])
        except AttributeError:
            pass
    return getattr(config, name, None)


def own_forward(module: nn.Module) -> Any:
    """The forward that this instance has in place of its class's, inside accelerate's hooks. None if it has none."""
    own = vars(module)
    forward = own.get("forward")
    if "_hf_hook" in own and isinstance(forward, functools.partial):
        forward = own.get("_old_forward")
    if forward is None or (getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module):
        return None
    return forward


def why_replaced(module: nn.Module) -> str | None:
    """Why calling the module may not run its class's own forward, or topkern's for it. The subject is left out."""
    forward = own_forward(module)
    if forward is not None and not isinstance(getattr(forward, "__self__", None), NewForward):
        return "has a forward that other code has put there"
    return None if _has_own_forward(type(module)) else "has a class whose forward other code has replaced"


def why_hooked(module: nn.Module) -> str | None:
    """Why calling the module does more than run its forward. The subject is left out."""
    if module._forward_hooks or module._forward_pre_hooks:
        return "has hooks"
    if unstable.global_forward_hooks or unstable.global_forward_pre_hooks:
        return "has hooks, as every module now does"
    if "_hf_hook" not in vars(module):
        return None
    if is_offloaded(module):
        return "is offloaded"
    only_move_inputs = all(type(hook).__name__ == "AlignDevicesHook" for hook in _accelerate_hooks(module))
    return None if only_move_inputs else "has hooks"


def why_wrapped(module: nn.Module) -> str | None:
    """Why the module must be called, rather than its weights used in its place. The subject is left out."""
    return why_hooked(module) or why_replaced(module)


def is_stock(function: Any) -> bool:
    """Whether no other library has put its own in this one's place."""
    return _home(function.func if isinstance(function, functools.partial) else function).startswith(_LIBRARIES)


def is_differentiated(*sources: Any) -> bool:
    """Whether a gradient is needed for any of these tensors and modules' parameters. The kernels compute none.

    Always true under torch.func, forward-mode gradients and torch.jit.trace, none of which sees into a kernel.
    """
    if unstable.in_func_transform() or unstable.in_forward_ad() or torch.jit.is_tracing():
        return True
    return torch.is_grad_enabled() and _requires_grad(sources)


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate brings the weights in only while the module itself runs."""
    return any(getattr(hook, "offload", False) for hook in _accelerate_hooks(module))


def why_not_plain(module: nn.Module) -> str | None:
    for weight in module.parameters():
        if type(weight) is not nn.Parameter:
            return f"its weights are sharded or quantised as {type(weight).__name__}"
        if weight.dtype == torch.float64:
            return "the kernels do not take float64"
    return None


def _requires_grad(source: Any) -> bool:
    if isinstance(source, nn.Module):
        return any(weight.requires_grad for weight in source.parameters())
    if isinstance(source, tuple):
        return any(_requires_grad(each) for each in source)
    return isinstance(source, Tensor) and source.requires_grad


def _accelerate_hooks(module: nn.Module) -> Any:
    hook = vars(module).get("_hf_hook")
    return () if hook is None else getattr(hook, "hooks", [hook])


@torch.compiler.assume_constant_result
def _has_own_forward(kind: Any) -> bool:
    home = _home(kind.forward)
    return home.startswith(_LIBRARIES) or home == kind.__module__


def _home(function: Any) -> str:
    """Where it was written. `functools.wraps` copies `__module__`, but not the globals."""
    return getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", "")
