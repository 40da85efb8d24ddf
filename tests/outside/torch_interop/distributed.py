"""Trains a stock and a converted model side by side in one of two processes, and compares them."""

import copy
import sys

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from tilewright.interop.torch import convert


def trained(model, rank):
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)
    batches = torch.Generator().manual_seed(rank)
    for _ in range(3):
        optimizer.zero_grad()
        parallel(torch.randn(3, 4, 8, 7, generator=batches)).square().mean().backward()
        optimizer.step()
    return model


def main(rank, meeting_file):
    store = distributed.FileStore(meeting_file, 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    stock = nn.Sequential(nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2))
    stock = stock.to(memory_format=torch.channels_last)

    ours = trained(convert(copy.deepcopy(stock)), rank)

    torch.testing.assert_close(ours.state_dict(), trained(stock, rank).state_dict())
    print(nn.utils.parameters_to_vector(p.contiguous() for p in ours.parameters()).tolist())
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
