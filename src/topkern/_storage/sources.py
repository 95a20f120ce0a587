"""The text from which a kernel is made, by which its tuned entries and its compiled code are known."""

import ast
import functools
import sys
from pathlib import Path
from types import ModuleType

_FOLLOWED = ("topkern._fp8", "topkern._ops", "topkern._lang", "topkern._vector")


@functools.cache
def sources_of(module: ModuleType) -> str:
    """The module's file and all that it imports from the families and the languages, their `api.py` aside."""
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        if (module := waiting.pop()).__name__ not in sources:
            sources[module.__name__], imported = _read(module)
            waiting += [sys.modules[name] for name in imported if name in sys.modules and not name.endswith(".api")]
    return "".join(text for _, text in sorted(sources.items()))


@functools.cache
def _read(module: ModuleType) -> tuple[str, list[str]]:
    """Its text, and the names that it may have imported as modules."""
    file = getattr(module, "__file__", None) or ""
    try:
        text = Path(file).read_text(encoding="utf-8") if file.endswith(".py") else ""
    except OSError:  # the package is in an archive, or was removed under this process
        text = ""
    imports = [node for node in ast.parse(text).body if isinstance(node, ast.ImportFrom)]
    return text, [
        name
        for node in imports
        if (node.module or "").startswith(_FOLLOWED)
        for name in (str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names))
    ]
