#!/usr/bin/env python3
"""Under `torchrun`: trains with DDP and FSDP, and compares the losses with one GPU's at the same
total batch. It tries the rest of `torch.distributed` too. Arguments choose among the checks."""

import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

STEPS = 12
BATCH = 32
# Of each step's loss. Only the order of some sums differs from one GPU's.
TOLERANCE = 1e-4

RANK = int(os.environ["RANK"])
RANKS = int(os.environ["WORLD_SIZE"])
GPU = torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def model() -> nn.Sequential:
    torch.manual_seed(1)
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(16, 64), *layers, nn.Linear(64, 16)).to(GPU)


def losses(net: nn.Module, rank: int, ranks: int) -> torch.Tensor:
    """Each step's mean loss over a rank's share of the batch."""
    inputs = torch.randn(STEPS, BATCH, 8, 16, generator=torch.Generator().manual_seed(2))
    optimiser = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    found = []
    for batch in inputs.chunk(ranks, dim=1)[rank].contiguous().to(GPU):
        loss = nn.functional.mse_loss(net(batch), batch.flip(2))
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        found.append(loss.detach())
    return torch.stack(found)


def trains(net: nn.Module) -> str:
    mean = losses(net, RANK, RANKS)
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    found, alone = mean.cpu(), losses(model(), 0, 1).cpu()
    difference = ((found - alone) / alone).abs().max().item()
    assert difference < TOLERANCE and alone[-1] < alone[0] / 2, (found, alone)
    return f"loss from {found[0]:.4f} to {found[-1]:.4f}, within {difference:.1e} of one GPU's"


def ddp() -> str:
    net = nn.parallel.DistributedDataParallel(model())
    words = trains(net)
    weights = torch.cat([it.detach().flatten() for it in net.parameters()])
    every = [torch.empty_like(weights) for _ in range(RANKS)]
    dist.all_gather(every, weights)
    assert all(torch.equal(it, weights) for it in every), "the ranks' weights differ"
    return words


def fsdp() -> str:
    return trains(FullyShardedDataParallel(model(), device_id=GPU))


def fsdp2() -> str:
    net = model()
    for part in [net[1], net[2], net]:
        fully_shard(part)
    return trains(net)


def of_rank(rank: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.arange(6 * RANKS) % 5 + rank).to(dtype)


def calls() -> str:
    """Only collectives and copies run on the GPU."""
    total = torch.stack([of_rank(rank) for rank in range(RANKS)]).sum(0)
    for dtype in [torch.int64, torch.uint8, torch.float16, torch.bfloat16, torch.float64]:
        values = of_rank(RANK, dtype).to(GPU)
        dist.all_reduce(values)
        assert torch.equal(values.cpu(), total.to(dtype)), dtype

    own, other = of_rank(RANK).to(GPU), of_rank(0).to(GPU)
    dist.all_to_all_single(other, own)
    blocks = [of_rank(rank).chunk(RANKS)[RANK] for rank in range(RANKS)]
    assert torch.equal(other.cpu(), torch.cat(blocks))

    after, before = (RANK + 1) % RANKS, (RANK - 1) % RANKS
    ring = [dist.P2POp(dist.isend, own, after), dist.P2POp(dist.irecv, other, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert torch.equal(other.cpu(), of_rank(before))

    first = dist.new_group([0])
    if RANK == 0:
        dist.broadcast(own, 0, first)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(own)
    for _ in range(3):
        graph.replay()
    assert torch.equal(own.cpu(), total * RANKS**2)
    return "as expected"


def main() -> None:
    checks: list[Callable[[], str]] = [calls, ddp, fsdp, fsdp2]
    torch.cuda.set_device(GPU)
    dist.init_process_group("nccl", device_id=GPU)
    for check in checks:
        if check.__name__ in sys.argv[1:] or not sys.argv[1:]:
            start = time.monotonic()
            words = check()
            if RANK == 0:
                print(f"{check.__name__}: {words} ({time.monotonic() - start:.1f} s)", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
