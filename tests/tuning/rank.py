"""One of two ranks, whose timings are opposite: python rank.py RANK FOLDER. It prints what it chose as JSON."""

import datetime
import json
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from tuning.bump.api import bump
from tuning.stopwatch import Stopwatch

from topkern import explain
from topkern._tuning import file as tuning_file
from topkern._tuning import store
from topkern._tuning.session import Session

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
file, report = folder / f"{rank}.json", {}


def tune(*rows, file=file, **options):
    with Session(file, make_timer=Stopwatch(**{"bc"[rank]: 50}), **options).running():
        for count in rows:
            bump(torch.zeros(count, 4))


def chosen(*rows):
    return [explain(bump, torch.zeros(count, 4)).tactic["name"] for count in rows]


# Rank 1's cache is warm for 1 and 2 rows. Rank 0's holds a stale entry for 16.
tune(*[(16,), (1, 2)][rank])
if rank == 0:
    tuning_file.add(file, [entry | {"source_hash": "old"} for entry in tuning_file.read(file)])
store.forget()
dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)

tune(1, 4)
report["no group"] = chosen(1, 4)

with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
    tune(2, 8, *[(32,), (16,)][rank], group=dist.group.WORLD)
report["group"], report["exchanges"] = chosen(2, 8, 16, 32), gather.call_count
report["file"] = sorted(tuning_file.text_of(entry) for entry in tuning_file.read(file))

tune(128 << rank, file=folder / "shared.json")
if rank == 0:
    tune(512)
    report["alone"] = chosen(512)

impatient = dist.new_group()
dist.barrier()
if rank == 0:
    impatient.set_timeout(datetime.timedelta(seconds=1))
    try:
        tune(1024, group=impatient)
    except RuntimeError as error:
        report["missing"], report["kept"] = str(error), chosen(1024)
    (folder / "done").touch()
end = time.monotonic() + 120
while not (folder / "done").exists() and time.monotonic() < end:  # rank 1 lives, and never joins the exchange
    time.sleep(0.05)
print(json.dumps(report))
