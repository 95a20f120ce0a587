"""A small warp-specialised kernel with planted mistakes: the executor must catch each, on every schedule.

out = bf16(q @ k.T) @ k over gathered rows k. A producer fills a ring of two slots, and a consumer multiplies:

    producer --full--> consumer --free--> producer
"""

import contextlib
import linecache
import re

import pytest
import torch

pytest.importorskip("triton", reason="needs Triton")

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from support.backends import executor_only
from support.executor import Executor, Finding, executing
from topkern._lang.hopper import barrier, copy_async, tma_load, tma_store
from topkern._testing.targets import TARGETS

pytestmark = executor_only

COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
SEEDS = range(4)
REPAIRS = {  # an instruction, and the source lines that did not ask for it
    r"bar(rier)?\.sync": r"warpgroup_mma|mbarrier\.(arrive|wait)|wait_group|fence_async_shared",
    r"fence\.proxy": "warpgroup_mma",
}


def without_repairs(ptx):
    """Triton adds barriers and proxy fences of its own around some operations, which would mend some mistakes."""
    kept, source = [], ""
    for line in ptx.splitlines():
        if line.lstrip().startswith(".loc"):
            here = re.search(r"// test_synchronisation.py:(\d+)", line)
            source = linecache.getline(__file__, int(here[1])) if here else ""
        if not any(re.search(repair, line) and re.search(cause, source) for repair, cause in REPAIRS.items()):
            kept.append(line)
    return "\n".join(kept)


@contextlib.contextmanager
def on_hopper(seed=0):
    with executing(Executor(TARGETS["sm90"], seed, without_repairs)), triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = False
        yield


@gluon.jit
def _gather(target, kv_ptr, index_ptr):
    rows = gl.load(index_ptr + gl.arange(0, 64, gl.SliceLayout(1, COPY)))[:, None]
    copy_async(target, kv_ptr + rows * 64 + gl.arange(0, 64, gl.SliceLayout(0, COPY))[None, :], rows >= 0)


@gluon.jit
def _produce(kv_ptr, index_ptr, blocks, ring, full, free, MISTAKE: gl.constexpr):
    for i in range(blocks):
        if MISTAKE != "no wait for a free slot":
            mbarrier.wait(free.index(i % 2), (i // 2 & 1) ^ (0 if MISTAKE == "producer starts on phase 0" else 1))
        _gather(ring.index(i % 2), kv_ptr, index_ptr + i * 64)
        if MISTAKE == "plain arrival after cp.async":
            barrier()
            mbarrier.arrive(full.index(i % 2), count=128)
        else:
            async_copy.mbarrier_arrive(full.index(i % 2), increment_count=False)
    if MISTAKE == "a copy that nobody awaits":
        mbarrier.wait(free.index(blocks % 2), (blocks // 2 & 1) ^ 1)
        _gather(ring.index(blocks % 2), kv_ptr, index_ptr)


@gluon.jit
def _consume(q_desc, blocks, q, p, ring, full, free, MISTAKE: gl.constexpr):
    mbarrier.expect(full.index(2), 4096 if MISTAKE == "wrong byte count" else 8192)
    tma_load(q_desc, [0, 0], full.index(2), q)
    if MISTAKE != "no wait for the TMA load":
        mbarrier.wait(full.index(2), 0)
    acc = gl.zeros([64, 64], gl.float32, MMA)
    for i in range(blocks):
        k = ring.index(i % 2)
        mbarrier.wait(full.index(i % 2), 0 if MISTAKE == "phase never flips" else i // 2 & 1)
        if MISTAKE != "no proxy fence after cp.async":
            fence_async_shared()
        s = warpgroup_mma(k, q.permute([1, 0]), gl.zeros([64, 64], gl.float32, MMA))
        if MISTAKE != "weights never stored":
            p.store(s.to(gl.bfloat16))
        if MISTAKE != "no proxy fence":
            fence_async_shared()
        if MISTAKE != "no barrier after the store":
            barrier()
        pending = warpgroup_mma(p.permute([1, 0]), k, acc, is_async=True)  # each warp reads what all have stored
        if MISTAKE == "slot freed before the wgmma ends":
            barrier()
            mbarrier.arrive(free.index(i % 2))
        acc = warpgroup_mma_wait(0, deps=[pending])
        if MISTAKE != "no barrier before the arrival":
            barrier()
        if MISTAKE != "slot freed before the wgmma ends":
            mbarrier.arrive(free.index(i % 2))
        barrier()
    if MISTAKE == "a wgmma that nobody awaits":
        warpgroup_mma_wait(1, deps=[warpgroup_mma(p, p, gl.zeros_like(acc), is_async=True)])
    return (acc,)


@gluon.jit
def _barriers(SIZE: gl.constexpr):
    return gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())


@gluon.jit
def _demo(q_desc, kv_ptr, index_ptr, out_desc, blocks, MISTAKE: gl.constexpr):
    q = gl.allocate_shared_memory(gl.bfloat16, [64, 64], SWIZZLED)
    p = gl.allocate_shared_memory(gl.bfloat16, [64, 64], SWIZZLED)
    ring = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 64], SWIZZLED)
    full, free = _barriers(3), _barriers(2)
    for i in gl.static_range(2):
        mbarrier.init(full.index(i), count=1 if MISTAKE == "wrong arrival count" else 128)
        mbarrier.init(free.index(i), count=1)
    mbarrier.init(full.index(2), count=1)
    (acc,) = gl.warp_specialize([
        (_consume, (q_desc, blocks, q, p, ring, full, free, MISTAKE)),
        (_produce, (kv_ptr, index_ptr, blocks, ring, full, free, MISTAKE)),
    ], [4], [72])  # fmt: skip
    q.store(acc.to(gl.bfloat16))
    fence_async_shared()
    barrier()
    tma_store(out_desc, [0, 0], q)
    if MISTAKE != "no wait for the TMA store":
        tma.store_wait(0)


def run_demo(mistake, seed):
    """q and out have 40 of the 64 rows, so TMA fills the rest on the way in and drops it on the way out."""
    generator = torch.Generator().manual_seed(0)
    q, kv = (torch.randn(rows, 64, generator=generator).bfloat16() for rows in (40, 500))
    indices = torch.randint(-20, 500, (5 * 64,), generator=generator, dtype=torch.int32)
    out = torch.full((64, 64), 7, dtype=torch.bfloat16)
    q_desc, out_desc = (TensorDescriptor.from_tensor(x, [64, 64], SWIZZLED.value) for x in (q, out[:40]))
    with on_hopper(seed):
        _demo[(1,)](q_desc, kv, indices, out_desc, 5, mistake, num_warps=4, maxnreg=168)
    keys = kv[indices[indices >= 0]].double()
    return out.double(), (q.double() @ keys.T).bfloat16().double() @ keys


@pytest.mark.parametrize("seed", SEEDS)
def test_the_correct_kernel_gives_the_right_numbers(seed):
    got, want = run_demo("", seed)
    assert (got[:40] - want).norm() / want.norm() < 2**-8
    assert (got[40:] == 7).all()


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("no wait for a free slot", r"race: cp\.async|phase"),
        ("producer starts on phase 0", "deadlock"),
        ("plain arrival after cp.async", r"race: wgmma.* AFTER cp\.async\.cg"),
        ("a copy that nobody awaits", r"in flight .*: cp\.async\.cg"),
        ("wrong byte count", "deadlock"),
        ("no wait for the TMA load", r"race: wgmma.* AFTER cp\.async\.bulk|race: cp\.async\.bulk.* AFTER wgmma"),
        ("phase never flips", "race|phase|deadlock"),
        ("weights never stored", "unwritten shared memory"),
        ("no proxy fence", "no proxy fence: wgmma.* AFTER st"),
        ("no proxy fence after cp.async", r"no proxy fence after cp\.async: wgmma"),
        ("no barrier after the store", "race: wgmma.* AFTER st|race: st.* AFTER wgmma"),
        ("slot freed before the wgmma ends", r"race: cp\.async.* AFTER wgmma"),
        ("no barrier before the arrival", r"race: cp\.async.* AFTER wgmma"),
        ("a wgmma that nobody awaits", "in flight .*: wgmma"),
        ("wrong arrival count", "more arrivals than an mbarrier expects"),
        ("no wait for the TMA store", r"in flight .*: cp\.async\.bulk"),
    ],
)
def test_a_planted_mistake_is_caught_on_every_schedule(mistake, complaint):
    for seed in SEEDS:
        with pytest.raises(Finding, match=complaint):
            run_demo(mistake, seed)


@gluon.jit
def _ping(ping, pong, MISTAKE: gl.constexpr):
    for i in range(2):
        mbarrier.arrive(ping)
        if MISTAKE != "no reply awaited":
            mbarrier.wait(pong, i)
        barrier()


@gluon.jit
def _pong(ping, pong, MISTAKE: gl.constexpr):
    for i in range(1 if MISTAKE == "a phase skipped" else 0, 2):
        mbarrier.wait(ping, i)
        if MISTAKE != "one warp replies for all":
            barrier()
        mbarrier.arrive(pong)


@gluon.jit
def _ping_pong(MISTAKE: gl.constexpr):
    both = _barriers(2)
    for i in gl.static_range(2):
        mbarrier.init(both.index(i), count=1)
    args = (both.index(0), both.index(1))
    gl.warp_specialize([(_ping, (args[0], args[1], MISTAKE)), (_pong, (args[0], args[1], MISTAKE))], [4], [24])


@pytest.mark.parametrize("mistake", ["no reply awaited", "one warp replies for all", "a phase skipped"])
def test_a_possible_hang_is_caught_though_no_data_is_at_stake(mistake):
    found = []
    for seed in range(12):
        with on_hopper(seed):
            _ping_pong[(1,)]("")
            with pytest.raises(Finding, match=r"phase|deadlock") as caught:
                _ping_pong[(1,)](mistake)
            found.append(str(caught.value))
    assert any("phase" in text for text in found)


@gluon.jit
def _one_warpgroup(kv_ptr, index_ptr, out_ptr, MISTAKE: gl.constexpr):
    ring = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 64], SWIZZLED)
    if MISTAKE == "misaligned rows":
        kv_ptr += gl.multiple_of(gl.load(index_ptr + 5), 8)  # it is 4
    for i in gl.static_range(2):
        _gather(ring.index(i), kv_ptr, index_ptr)
        async_copy.commit_group()
    async_copy.wait_group(2 if MISTAKE == "too many groups left in flight" else 1)
    fence_async_shared()
    if MISTAKE != "no barrier after wait_group":
        barrier()
    zero, k = gl.zeros([64, 64], gl.float32, MMA), ring.index(0)
    first = warpgroup_mma(k, k.permute([1, 0]), zero, is_async=True)
    second = warpgroup_mma(k, k, zero, is_async=True)
    total = zero + warpgroup_mma_wait(2 if MISTAKE == "accumulator read early" else 1, deps=[first])
    total += warpgroup_mma_wait(0, deps=[second])
    async_copy.wait_group(0)
    barrier()  # the sum takes over the ring's memory
    gl.store(out_ptr, gl.sum(gl.sum(total, 1), 0))


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("misaligned rows", "misaligned address"),
        ("too many groups left in flight", "race: wgmma"),
        ("no barrier after wait_group", "race: wgmma"),
        ("accumulator read early", "reads an unfinished accumulator"),
    ],
)
def test_mistakes_within_one_warpgroup(mistake, complaint):
    kv, indices, out = torch.ones(65, 64).bfloat16(), torch.arange(-1, 63).int(), torch.empty(1)
    with on_hopper():
        _one_warpgroup[(1,)](kv, indices, out, "")
        assert out.item() == 2 * 63 * 63 * 64  # the masked row is zeros
        with pytest.raises(Finding, match=complaint):
            _one_warpgroup[(1,)](kv, indices, out, mistake)


@gluon.jit
def _spin(flag_ptr):
    while gl.atomic_add(flag_ptr, 0) == 0:
        pass


def test_an_endless_loop_raises(monkeypatch):
    monkeypatch.setattr("support.executor.launch.MOST_STEPS", 10_000)
    with on_hopper(), pytest.raises(Finding, match="loop for ever"):
        _spin[(1,)](torch.zeros(1, dtype=torch.int32))
