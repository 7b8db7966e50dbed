"""Two processes under DistributedDataParallel, over gloo."""

import pytest
import torch
import torch.distributed as dist
from cases import crossed
from harness import DEVICE, assert_same, gradients, lowerings, reference, state
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hopcompat as hc


def worker(rank, store):
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for operator in ("while_loop", "scan", "scan_layers"):
        torch.manual_seed(0)
        model, (x, n) = crossed(operator, "batch_norm_1d")
        ours, theirs = DistributedDataParallel(model), DistributedDataParallel(reference(model))
        for step in range(2):
            args = x + rank + step * x.sin(), n + rank
            with hc.lowered(), lowerings() as seen:
                for wrapped in (ours, theirs):
                    torch.utils._pytree.tree_leaves(wrapped(*args))[-1].pow(3).sum().backward()
            assert len(seen) == 1
            assert_same((gradients(ours, ()), state(ours)), (gradients(theirs, ()), state(theirs)))
    if DEVICE == "cuda":  # torch's SyncBatchNorm runs on no CPU
        norm = nn.SyncBatchNorm(3).cuda()
        with hc.lowered(), pytest.raises(hc.TraceError, match="SyncBatchNorm"):
            hc.map(norm, torch.ones(2, 4, 3).cuda())
    with hc.lowered(), pytest.raises(hc.TraceError, match="collective"):
        hc.map(lambda x: dist.all_reduce(x * 2), torch.ones(2, 3))
    dist.destroy_process_group()


def test_gradients_and_buffers_equal_those_around_the_python_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (str(tmp_path / "store"),), nprocs=2)
