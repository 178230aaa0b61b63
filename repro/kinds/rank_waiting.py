"""Rank 0 maps while rank 1 idles at a barrier, so that it can read the result from the cache afterwards.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 rank_waiting.py

--fixed has each rank map its own shard.
"""

import os
import shutil
import sys
import tempfile
import time

import torch.distributed as dist
from datasets import Dataset, load_from_disk


def translate(row):
    time.sleep(0.02)  # stands in for the model
    return {"translation": row["text"][::-1]}


if __name__ == "__main__":
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    folder = [tempfile.mkdtemp() if rank == 0 else None]
    if rank == 0:
        Dataset.from_dict({"text": [f"sentence {i}" for i in range(600)]}).save_to_disk(folder[0])
    dist.broadcast_object_list(folder)
    ds = load_from_disk(folder[0])

    if "--fixed" in sys.argv:
        ds = ds.shard(dist.get_world_size(), rank, contiguous=True).map(translate)
    else:
        if rank != 0:
            dist.barrier()  # wait for rank 0
        ds = ds.map(translate)
        if rank == 0:
            dist.barrier()
    print(f"rank {rank} has {len(ds)} rows")

    dist.barrier()
    if rank == 0:
        shutil.rmtree(folder[0])
    dist.destroy_process_group()
