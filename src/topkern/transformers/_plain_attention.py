"""Whether an attention module computes plain attention over its cache, told from its source and from a probe.

Whatever the forward does before and after is its own affair. In between it must add the new keys and values to the
cache, and hand what comes back to transformers' attention function and to nothing else. Then the cache's update can be
put off until that function, which is what `_quest.py` does.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from topkern.transformers._attention import CACHE_NAMES, EAGER, View, own_function

_KEYWORDS = {"dropout", "scaling", "sliding_window", "s_aux", "softcap", "position_ids", "output_attentions", None}
_INTERFACE = "ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)"


def why_not_plain_attention(module: Any) -> str | None:
    kind = type(module)
    if not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not one of transformers' own classes"
    try:
        forward = _parsed(kind.forward)
    except (OSError, TypeError, SyntaxError):
        forward = None
    if not isinstance(forward, ast.FunctionDef):
        return f"the source of {kind.__name__} cannot be read"
    reason = _why_not_forward(list(_taken(forward.body, module)), forward) or _why_not_eager(module)
    return reason and f"{kind.__name__} {reason}"


@functools.cache
def _parsed(function: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]


def _taken(statements: list[ast.stmt], module: Any) -> Iterator[ast.stmt]:
    """With each `if self.flag` replaced by the branch that this module takes."""
    for statement in statements:
        test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
        if isinstance(statement, ast.If) and isinstance(flag := vars(module).get(test.removeprefix("self.")), bool):
            yield from _taken(statement.body if flag else statement.orelse, module)
        else:
            yield statement


def _why_not_forward(body: list[ast.stmt], forward: ast.FunctionDef) -> str | None:
    updates = [(i, names) for i, statement in enumerate(body) if (names := _updated_by(statement))]
    if len(updates) != 1 or any(_uses(body[:i] + body[i + 1 :], CACHE_NAMES) for i, _ in updates):
        return "does not use its cache for just one update of its keys and values"
    (start, names), text = updates[0], "\n".join(map(ast.unparse, body))
    later = body[start + 1 :]
    calls = [each.value for each in later if isinstance(each, ast.Assign) and _calls(each.value, "attention_interface")]
    is_direct = (
        _INTERFACE in text and text.count("_attn_implementation") == 1 and _uses(body, ["attention_interface"]) == 2
    )
    if len(calls) != 1 or not is_direct:
        return "does not make just one call of transformers' attention function"
    call: Any = calls[0]
    given = [ast.unparse(argument) for argument in call.args]
    if len(given) != 5 or given[0] != "self" or given[2:4] != names or _uses(later, names) != 2:
        return "does more with its cached keys and values than attend to them"
    if unknown := {keyword.arg for keyword in call.keywords} - _KEYWORDS:
        return f"passes {', '.join(sorted(unknown))} to attention"
    rest, own = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg is None], forward.args.kwarg
    return None if own and rest == [own.arg] else "does not pass its keywords to attention"


def _updated_by(statement: ast.stmt) -> list[str]:
    """[k, v] for `if cache is not None: k, v = cache.update(k, v, self.layer_idx, ...)`."""
    if not isinstance(statement, ast.If) or statement.orelse or len(statement.body) != 1:
        return []
    test = ast.unparse(statement.test).removesuffix(" and (not self.is_kv_shared_layer)")  # those never come here
    cache, (update,) = test.removesuffix(" is not None"), statement.body
    if cache not in CACHE_NAMES or not isinstance(update, ast.Assign) or not _calls(update.value, f"{cache}.update"):
        return []
    call: Any = update.value
    *names, layer = [ast.unparse(argument) for argument in call.args[:3]] or [""]
    results = [ast.unparse(target) for target in getattr(update.targets[0], "elts", ())]
    return names if layer == "self.layer_idx" and results == names else []


def _calls(node: ast.expr, function: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == function


def _uses(statements: list[ast.stmt], names: Any) -> int:
    return sum(isinstance(node, ast.Name) and node.id in names for each in statements for node in ast.walk(each))


def _why_not_eager(module: Any) -> str | None:
    """The model's eager function defines its attention, and may read more from the module than it is passed."""
    values = torch.arange(96, dtype=torch.float32, device="cpu").square().sin()
    q, sink = values[:16].view(1, 2, 1, 8) * 9, values[1:3]
    k, v = values[16:].view(2, 1, 1, 5, 8)
    logits, has_sinks = q @ k.mT * 0.3, getattr(module, "sinks", None) is not None
    share = (logits.logsumexp(3, keepdim=True) - sink.view(2, 1, 1)).sigmoid() if has_sinks else 1
    posed = View(module, num_key_value_groups=2, training=False, sinks=sink if has_sinks else None)
    try:
        got = own_function(module, EAGER)(posed, q, k, v, None, scaling=0.3, dropout=0.0)[0].transpose(1, 2)
        is_plain = torch.allclose(got.float(), logits.softmax(3) @ v * share, atol=2e-2 if got.itemsize < 4 else 1e-4)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):  # it depends on the model's own sizes
        is_plain = False
    return None if is_plain else "has an eager function that is not plain softmax attention"
