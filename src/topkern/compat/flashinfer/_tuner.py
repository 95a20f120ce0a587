"""FlashInfer's `autotune` and `AutoTuner`, on topkern's sessions, timers and tuning file."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple

import torch

from topkern._core.checks import check_int
from topkern._core.device import describe_device
from topkern._core.operation import Call, by_rule, intercepted
from topkern._storage.files import as_path
from topkern._testing.outline import Outline, TensorSpec
from topkern._tuning import store
from topkern._tuning.file import Entry, identity, text_of
from topkern._tuning.keys import buckets_to, triton_version
from topkern._tuning.recording import batch_of
from topkern._tuning.runner_keys import PREFIX, RunnerCall, checked_call, describe, has_data, shapes_of, source_hash
from topkern._tuning.runner_trials import FALLBACK, Candidate, tune_bucket
from topkern._tuning.runner_types import (
    AutoTunerStatistics,
    OptimizationProfile,
    TunableRunner,
    TuningConfig,
    is_hashable,
)
from topkern._tuning.search import warn
from topkern._tuning.session import Session, refuse_capture, sizes_of

MOE_NAME = "flashinfer::trtllm_fp8_block_scale_moe"  # FlashInfer's name for both of its functions
MOE_OPERATIONS = frozenset({"fused_moe", "moe_route"})
MOST_MISSES = 4096  # that the statistics list for one operation


class Scope(NamedTuple):
    """What the enclosing `autotune` blocks ask for."""

    sessions: tuple[Session, ...] = ()
    is_tuning: bool = False
    buckets: tuple[int, ...] | None = None
    round_up: bool = False
    skipped: frozenset[str] = frozenset()
    tie_tolerance: float | None = None


_scope: ContextVar[Scope] = ContextVar("topkern_flashinfer_scope", default=Scope())  # noqa: B039
_latest_inputs: dict[str, list[tuple[Any, torch.device | None]]] = {}  # by operation: specs, or what has no data


def _narrowed(scope: Scope, buckets: Any, round_up: Any, skip_ops: Any, replays: Any, tolerance: Any) -> Scope:
    if buckets is not None:
        if not (sizes := sizes_of("tuning_buckets", buckets)):
            raise ValueError("tuning_buckets must hold at least one size, or be None")
        scope = scope._replace(buckets=sizes)
    if round_up is not None:
        scope = scope._replace(round_up=bool(round_up))
    if skip_ops is not None:
        names = list(skip_ops) if isinstance(skip_ops, Iterable) and not isinstance(skip_ops, str) else [skip_ops]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"skip_ops must be a str or a set of them, got {skip_ops!r:.80}")
        scope = scope._replace(skipped=scope.skipped.union(names))
    if replays is not None:
        check_int("cuda_graph_profile_replays", replays, 1)
    if tolerance is not None:
        if not isinstance(tolerance, numbers.Real):
            raise TypeError(f"tie_tolerance must be a number, got {type(tolerance).__name__}")
        if not 0 <= float(tolerance) < 1:
            raise ValueError(f"tie_tolerance must be at least 0 and below 1, got {tolerance}")
        scope = scope._replace(tie_tolerance=float(tolerance))
    return scope


def _token_counts(outline: Outline) -> Iterable[int]:
    """An engine makes one call of its largest size, and relies on every smaller one being tuned with it."""
    return _scope.get().buckets or buckets_to(batch_of(outline))


def _tunes_moe(operation: str) -> bool:
    return operation in MOE_OPERATIONS and _scope.get().is_tuning


def _untuned_moe(call: Call, proceed: Callable[[Call], Any]) -> Any:
    return proceed(call._replace(choose=by_rule) if call.operation.name in MOE_OPERATIONS else call)


@contextlib.contextmanager
def autotune(
    tune_mode: bool = True,
    cache: str | None = None,
    tuning_buckets: tuple[int, ...] | None = None,
    round_up: bool | None = None,
    skip_ops: str | set[str] | None = None,
    cuda_graph_profile_replays: int | None = None,
    tie_tolerance: float | None = None,
) -> Iterator[None]:
    """Tune this thread's calls of `choose_one` as they come, and its MoE calls when the block ends.

    Args:
        tune_mode: False only loads `cache` and applies the other options.
        cache: a tuning file of topkern's, read on entry and written on exit. With None, nothing is written.
        tuning_buckets: the sizes to measure, in place of each operation's own. A runner's size takes the one below it.
        round_up: a runner's size takes the choice of the bucket above it.
        skip_ops: names of operations that take their fallback. Those of nested blocks add up.
        cuda_graph_profile_replays: not needed, as the timer chooses its own count.
        tie_tolerance: a runner's earliest tactic within this share of the fastest wins.
    """
    scope = _narrowed(_scope.get(), tuning_buckets, round_up, skip_ops, cuda_graph_profile_replays, tie_tolerance)
    path = None if cache is None else as_path("cache", cache)
    session = Session(path, wants=_tunes_moe, batch_sizes=_token_counts)
    with contextlib.ExitStack() as stack:
        if tune_mode:
            stack.enter_context(session.running())
            scope = scope._replace(sessions=(*scope.sessions, session), is_tuning=True)
        else:
            session.load()
        if MOE_NAME in scope.skipped:
            stack.enter_context(intercepted(_untuned_moe))
        stack.callback(_scope.reset, _scope.set(scope))
        yield


def _is_flashinfers(key: dict[str, Any]) -> bool:
    return key["operation"].startswith(PREFIX) or key["operation"] in MOE_OPERATIONS


def _runner_name(call: RunnerCall, i: int) -> str:
    return f"{i}:{type(call.runners[i]).__qualname__}"


def _runner_of(call: RunnerCall, entry: Entry) -> int | None:
    """None if the entry is stale."""
    if entry.get("triton") != triton_version(describe_device(call.device)):
        return None
    for i, runner in enumerate(call.runners):
        if entry["kernel"] == _runner_name(call, i) and entry.get("source_hash") == source_hash(type(runner)):
            return i
    return None


def _is_fresh(call: RunnerCall, entry: Entry) -> bool:
    return _runner_of(call, entry) is not None


def _stored(call: RunnerCall, key: dict[str, Any]) -> Candidate | None:
    """Only a tactic that the runner offers for these very inputs is ever returned."""
    for entry, _ in store.find(store.own(), key):
        if (i := _runner_of(call, entry)) is not None:
            offered = call.runners[i].get_valid_tactics(list(call.inputs), OptimizationProfile(shapes_of(call.inputs)))
            for tactic in [*offered, -1]:
                if text_of(entry["tactic"]) == text_of({"tactic": describe(tactic)}):
                    return Candidate(i, tactic)
    return None


def _look_up(call: RunnerCall, scope: Scope) -> Candidate | None:
    def by_key() -> Candidate | None:
        return _stored(call, call.key(call.identity(), call.present(scope.buckets, scope.round_up), scope.buckets))

    signature = call.signature(), scope.buckets, scope.round_up
    try:
        return store.runner_choices[signature]
    except TypeError:  # something in it cannot be hashed
        return by_key()
    except KeyError:
        found = store.runner_choices[signature] = by_key()
        return found


def _at_shape(x: Any, device: torch.device | None, shape: Sequence[int]) -> Any:
    """An uninitialised tensor like the one that `x` describes; an input that had no data stays as it was."""
    if device is None:
        return x
    return (
        x.resized(shape).empty(device)
        if len(shape) == len(x.shape)
        else torch.empty(shape, dtype=x.dtype, device=device)
    )


class AutoTuner:
    """Chooses among the tactics of a user's runners. The constructor's arguments are not needed by topkern's timers."""

    _instance: ClassVar["AutoTuner | None"] = None

    def __init__(self, warmup: int = 3, repeat: int = 10, stream_delay_micro_secs: int = 5000) -> None:
        self.warmup, self.repeat, self.stream_delay_micro_secs = warmup, repeat, stream_delay_micro_secs
        self.stats = AutoTunerStatistics()

    @classmethod
    def get(cls) -> "AutoTuner":
        """The instance of this process. All instances share what has been tuned."""
        if cls._instance is None:
            cls._instance = cls()
        return cls._instance

    @property
    def is_tuning_mode(self) -> bool:
        """Whether `choose_one` tunes in this thread: inside `autotune(tune_mode=True)`, unless set otherwise."""
        return _scope.get().is_tuning

    @is_tuning_mode.setter
    def is_tuning_mode(self, value: bool) -> None:
        """Holds until the enclosing `autotune` block ends."""
        _scope.set(_scope.get()._replace(is_tuning=bool(value)))

    def choose_one(
        self, custom_op: str, runners: list[TunableRunner], tuning_config: TuningConfig, inputs: list[Any],
        **kwargs: Any,
    ) -> tuple[TunableRunner, Any]:  # fmt: skip
        """Return the runner and the tactic for `inputs`; with none known, `(runners[0], -1)`.

        Inside `autotune`, every bucket that is not known is measured first, on made-up tensors and copies. None, empty
        and meta tensors, and all that is no tensor reach the runner as they are, as do `kwargs`.
        """
        call, scope = checked_call(custom_op, runners, tuning_config, inputs), _scope.get()
        if custom_op in scope.skipped:
            return runners[0], -1
        if scope.is_tuning and len(call.specs()) == len(tuning_config.dynamic_tensor_specs):
            self._tune(call, scope._replace(sessions=scope.sessions or (Session(None),)), kwargs)
        found = _look_up(call, scope)
        if found is None:
            self.stats.cache_misses += 1
            if len(missed := self.stats.cache_miss_config_collection.setdefault(custom_op, set())) < MOST_MISSES:
                missed.add(OptimizationProfile(shapes_of(inputs)))
        i, tactic = found or FALLBACK
        return runners[i], tactic

    def _tune(self, call: RunnerCall, scope: Scope, kwargs: dict[str, Any]) -> None:
        session, common, entries = scope.sessions[-1], call.identity(), list[Entry]()
        _latest_inputs[call.name] = [(TensorSpec.of(x), x.device) if has_data(x) else (x, None) for x in call.inputs]
        is_fresh, version = functools.partial(_is_fresh, call), triton_version(describe_device(call.device))
        try:
            for sizes in call.buckets(scope.buckets):
                wanted = {"key": call.key(common, sizes, scope.buckets), "triton": version}
                measure = functools.partial(self._measure, call, sizes, wanted, scope, kwargs)
                if entry := session.settled.get(identity(wanted)) or session.settle(wanted, is_fresh, measure):
                    entries.append(entry)
        except torch.OutOfMemoryError:
            warn(f"tuning {call.name} ran out of memory; the buckets that are left take tactic -1")
        if (after := call.identity()) != common:  # a runner has set an attribute, as in its preparation
            entries = [entry | {"key": entry["key"] | after} for entry in entries]
            store.adopt(entries, store.UNSAVED)
        for enclosing in scope.sessions:
            enclosing.settled |= {identity(entry): entry for entry in entries}

    def _measure(
        self, call: RunnerCall, sizes: Sequence[int], wanted: Entry, scope: Scope, kwargs: dict[str, Any]
    ) -> Entry:
        refuse_capture()
        shapes, timer = call.shapes_at(sizes), scope.sessions[-1].make_timer(call.device)
        candidates, verdict = tune_bucket(call, shapes, kwargs, timer, scope.tie_tolerance)
        best = None if verdict.winner is None else candidates[verdict.winner]
        name, stats, notes = call.name, self.stats, []
        stats.tuned_op_total_configs[name] = stats.tuned_op_total_configs.get(name, 0) + 1
        stats.tuned_op_successful_configs[name] = stats.tuned_op_successful_configs.get(name, 0) + (best is not None)
        for place, reason in verdict.rejected.items():
            i, tactic = candidates[place]
            kind = type(call.runners[i]).__name__
            stats.failed_profiling_count.setdefault(name, set()).add(OptimizationProfile(shapes))
            stats.failed_tactics.setdefault(f"{name}::{kind}", set()).add(
                tactic if is_hashable(tactic) else repr(tactic)
            )
            notes.append({"kernel": _runner_name(call, i), "tactic": describe(tactic), "reason": reason})
        i, tactic = best or FALLBACK
        found = {"kernel": _runner_name(call, i), "tactic": {"tactic": describe(tactic)}}
        found |= {"source_hash": source_hash(type(call.runners[i]))} | verdict.figures
        return wanted | found | ({"rejected": notes} if notes else {})

    def search_cache(
        self, custom_op: str, runners: list[TunableRunner], input_shapes: tuple[tuple[int, ...], ...],
        tuning_config: TuningConfig, inputs: list[Any] | None = None,
    ) -> tuple[bool, int, Any, OptimizationProfile | None]:  # fmt: skip
        """Return (found, the runner's place, its tactic, None), and never tune.

        Dtypes and layouts are part of the key. Without `inputs`, they are those of the latest call that tuned.
        """
        if inputs is None:
            if len(kinds := _latest_inputs.get(custom_op, [])) != len(input_shapes):
                return False, 0, -1, None
            inputs = [_at_shape(*kind, shape) for kind, shape in zip(kinds, input_shapes, strict=True)]
        found = _look_up(checked_call(custom_op, runners, tuning_config, inputs), _scope.get())
        return (False, 0, -1, None) if found is None else (True, found.runner, found.tactic, None)

    def save_configs(self, path: str) -> None:
        """Add what this process knows of runners and of the MoE functions to a tuning file."""
        entries = [entry for entry in store.own_entries() if _is_flashinfers(entry["key"])]
        store.store_or_warn(as_path("path", path), entries)

    def load_configs(self, path: str) -> bool:
        """Return whether the file had entries. One that is missing or cannot be used gives a warning."""
        return store.load(as_path("path", path))

    def clear_cache(self) -> None:
        """Forget, in this process, what it knows of runners and of the MoE functions. No file changes."""
        for session in _scope.get().sessions:
            session.settled.clear()
        store.forget(only=_is_flashinfers)

    def reset_statistics(self) -> None:
        self.stats = AutoTunerStatistics()
