"""Running transformers' models on topkern's kernels."""

_NEEDS = "running a model needs transformers 5.17 or later"
_ADVICE = "install topkern with its extra, topkern[transformers]"

try:
    from transformers import __version__ as _found
except ModuleNotFoundError as error:
    raise ImportError(f"{_NEEDS}, and {error.name} is not installed; {_ADVICE}") from None
if tuple(int(part) for part in _found.split(".")[:2]) < (5, 17):
    raise ImportError(f"{_NEEDS}, found {_found}; {_ADVICE}")

from topkern.transformers._loading import load  # noqa: E402
from topkern.transformers._patch import patch, report, unpatch  # noqa: E402

__all__ = ["load", "patch", "report", "unpatch"]
