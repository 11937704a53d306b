"""A whole training job, for the costs that show only from outside. It prints its timestamps and its memory."""

import json
import sys
import time

import psutil
import torch
from torch import nn
from workloads import Training


def main(steps, layers):
    torch.set_num_threads(1)
    training = Training("MLP")
    if layers:  # As small as a model can be, so that a long run is soon over.
        training.model = nn.Sequential(nn.Linear(256, 10), *(nn.Linear(10, 10) for _ in range(layers - 1)))
        training.optimizer = torch.optim.SGD(training.model.parameters(), 1e-5)
    memory, times = [], []
    for step in range(steps):
        training.step()
        if step == 0 or (step + 1) % (steps // 10) == 0:
            times.append(time.time())
            memory.append(psutil.Process().memory_info().rss)
    print(json.dumps({"times": times, "memory": memory}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
