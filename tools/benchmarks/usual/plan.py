"""A ResNet-18's arithmetic and peak memory in one step, by PyTorch's own tools. Arguments: the crops and their size."""

import sys

import torch
import torchvision
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.flop_counter import FlopCounterMode

if __name__ == "__main__":
    crops, size = map(int, sys.argv[1:])
    with FakeTensorMode():
        network = torchvision.models.resnet18()
        optimiser = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
        memory = MemTracker()
        memory.track_external(network, optimiser)
        with memory, FlopCounterMode(display=False) as flops:
            with torch.autocast("cpu", torch.bfloat16):
                loss = network(torch.empty(crops, 3, size, size)).square().mean()
            loss.backward()
            optimiser.step()
    print(flops.get_total_flops(), memory.get_tracker_snapshot("peak"))
