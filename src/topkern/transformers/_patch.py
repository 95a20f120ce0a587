"""Walking a model, and offering each of its modules to each kind of replacement."""

import inspect
import warnings
from types import ModuleType
from typing import NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel

from topkern._core.checks import check_int
from topkern.transformers import _compressed, _experts, _fp8_linear, _halves, _latent, _quest
from topkern.transformers._attention import CACHE_NAMES
from topkern.transformers._replacement import NewForward, Options, why_replaced
from topkern.transformers._report import Report
from topkern.transformers._selection import LEAST_BUDGET, SELECTIONS

KINDS = (_latent, _compressed, _quest, _experts, _fp8_linear, _halves)  # the first that takes a module gets it

Model = TypeVar("Model", bound=nn.Module)


class Outcome(NamedTuple):
    """Kept on each module that a kind concerns, as `_topkern`."""

    replacement: NewForward | None
    text: str


def patch(
    model: Model, *, quest_budget: int | None = None, fp8_experts: bool = False, selection: str = "tokens"
) -> Model:
    """Make a transformers model use topkern's kernels, in place, and return it.

    DeepSeek's attention (MLA, DSA and V4's), experts and FP8 linear layers are replaced; on a CPU, 16-bit linear layers
    and norms too. With `quest_budget`, a one-token step of other attention reads that many tokens for each KV head;
    longer steps stay dense. `selection` is "tokens", chosen one by one by the keys' sketch, or Quest's "pages" of 16.
    `fp8_experts` quantises float experts to FP8 and frees the originals, for good. Modules that cannot be served are
    left as they are, and `report` says why. Patching again replaces the earlier patch, but quantised experts stay.
    """
    _check_model(model)
    options = check_options(quest_budget, fp8_experts, selection)
    quantised = served_by(model, _experts.QuantisedExperts)
    modules = [module for module in model.modules() if module not in quantised]
    for module in modules:
        _restore(module)
    without_cache = _without_cache(model)
    for module in modules:
        outcome = _offer(module, options._replace(gets_cache=module not in without_cache))
        if outcome is not None:
            vars(module)["_topkern"] = outcome
    if quest_budget is not None and not served_by(model, _quest.Quest):
        warnings.warn(f"Quest replaced nothing in this model: {why_no_quest(model)}", stacklevel=2)
    if fp8_experts and not served_by(model, _experts.Experts):
        warnings.warn(f"fp8_experts quantised nothing in this model: {why_no_experts(model)}", stacklevel=2)
    if quantised and not fp8_experts:
        warnings.warn("the experts stay in FP8, since an earlier patch freed the originals", stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model.

    Experts that `patch` quantised return to their dtype with FP8's rounding in them, and a warning says so.
    """
    _check_model(model)
    for module in list(model.modules()):
        _restore(module)
    return model


def report(model: nn.Module) -> Report:
    """What `patch` replaced, what it skipped and what `load` decoded to floats, with the reasons. Prints as a table.

    `.replaced`, `.skipped` and `.decoded` are keyed by module name. A module counts as skipped while something that
    was done to it after `patch` makes the model's own code run.
    """
    _check_model(model)
    found = Report({}, {}, {})
    for name, module in model.named_modules():
        if (outcome := vars(module).get("_topkern")) is not None:
            reason = outcome.text if outcome.replacement is None else outcome.replacement.why_idle()
            (found.skipped if reason else found.replaced)[name] = reason or outcome.text
        if (reason := vars(module).get("_topkern_decoded")) is not None:
            found.decoded[name] = reason
    return found


def check_options(quest_budget: object, fp8_experts: object, selection: object) -> Options:
    if not isinstance(fp8_experts, bool):
        raise TypeError(f"fp8_experts must be a bool, got {type(fp8_experts).__name__}")
    if not isinstance(selection, str) or selection not in SELECTIONS:
        error = ValueError if isinstance(selection, str) else TypeError
        raise error(f"selection must be {' or '.join(map(repr, SELECTIONS))}, got {selection!r}")
    budget = None if quest_budget is None else check_int("quest_budget", quest_budget, LEAST_BUDGET)
    return Options(budget, fp8_experts, selection)


def served_by(model: nn.Module, kind: type | tuple[type, ...]) -> set[nn.Module]:
    """The modules whose replacement is of this class."""
    outcomes = {module: vars(module).get("_topkern") for module in model.modules()}
    return {module for module, outcome in outcomes.items() if outcome and isinstance(outcome.replacement, kind)}


def why_no_quest(model: nn.Module) -> str:
    return _reasons(model, _quest) or "it has no attention layer"


def why_no_experts(model: nn.Module) -> str:
    return _reasons(model, _experts) or "it has no experts"


def _reasons(model: nn.Module, kind: ModuleType) -> str:
    """Each distinct reason for which this kind did not get the modules that it concerns, on one line."""
    outcomes = (vars(module)["_topkern"] for module in model.modules() if kind.concerns(module))
    texts = (text if replacement is None else f"it runs {text}" for replacement, text in outcomes)
    return "; ".join(dict.fromkeys(texts))


def _without_cache(model: nn.Module) -> set[nn.Module]:
    """The modules whose nearest enclosing transformers model takes no cache, as encoders and forecasters do not."""
    found: set[nn.Module] = set()
    for part in model.modules():  # outer ones come first
        if isinstance(part, PreTrainedModel):
            takes_cache = inspect.signature(type(part).forward).parameters.keys() & set(CACHE_NAMES)
            found = found - set(part.modules()) if takes_cache else found | set(part.modules())
    return found


def _restore(module: nn.Module) -> None:
    outcome = vars(module).get("_topkern")
    if outcome is not None and outcome.replacement is not None:
        outcome.replacement.remove()
    vars(module).pop("_topkern", None)


def _offer(module: nn.Module, options: Options) -> Outcome | None:
    reasons = []
    for kind in (kind for kind in KINDS if kind.concerns(module)):
        if reason := kind.why_not(module, options):
            reasons.append(reason)
        elif reason := why_replaced(module):
            reasons.append(f"it {reason}")
        else:
            replacement = kind.install(module, options)
            return Outcome(replacement, replacement.description)
    return Outcome(None, "; ".join(dict.fromkeys(reasons))) if reasons else None


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module) or not any(isinstance(part, PreTrainedModel) for part in model.modules()):
        raise TypeError(f"model must be a transformers PreTrainedModel, or hold one; got {type(model).__name__}")
