"""The CPU benchmark's cases at tiny sizes; and, as a peer, one that misbehaves as SMALL_LAYERS_PEER says."""

import os
import signal
from dataclasses import replace

import torch

from topkern._measure.cpu import workloads as real
from topkern._ops.mla import cases as mla
from topkern._ops.moe.cases import Layer
from topkern._ops.quest import cases as quest
from topkern._ops.sketch import cases as sketch

NAME = "Rogue"
LAYER = Layer(24, 16, 512, 256, top_k=4)


def workloads():
    return [
        real.experts("moe-1", "MoE, 1 token", LAYER, 1),
        real.experts("moe-24", "MoE, 24 tokens", LAYER, 24),
        real.attention("mla-4", "MLA", mla.Decode(lengths=(256,), heads=4)),
        real.attention("decode-4", "Sparse", mla.SparseDecode(batch=1, topk=64, heads=4, cache_format="dsv32")),
        real.attention("prefill-4", "Prefill", mla.Prefill(queries=3, topk=64, heads=4)),
        real.indexer("indexer", "Indexer", 2048, 256),
        real.against_dense("quest", "Quest", quest.benchmark("quest", 1, 8, 512, 128)),
        real.against_dense("sketch", "Sketch", sketch.benchmark("sketch", 1, 8, 512, 128)),
        real.experts("moe-mxfp4-24", "MXFP4 MoE", replace(LAYER, hidden=320, inter=160, packed="mxfp4"), 24),
    ]


def two_workloads():
    return workloads()[0:3:2]


def is_installed():
    return True


def waker(route):
    return None


def routes(task):
    def make():
        match os.environ["SMALL_LAYERS_PEER"]:
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "raise":
                raise OSError("no such symbol")
        return lambda: torch.zeros(*task.q.shape[:3], task.d_v)

    return {"only": make}
