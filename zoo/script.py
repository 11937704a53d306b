"""A job's script, which `stepscope run` starts. It notes each step's end by its own clock, in `rank-<N>.jsonl`."""

import json
import os
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

from zoo.cases import CASES


def main(name, faulty, seed, options):
    (case,) = (case for case in CASES if case.name == name)
    if case.ranks > 1:
        dist.init_process_group("gloo")
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    # By lines, since a job that hangs never closes the file.
    with open(f"rank-{os.environ.get('RANK', 0)}.jsonl", "w", buffering=1) as log:
        for step in case.run(faulty, **options):
            print(json.dumps({"time": time.time(), **(step if case.job.delays else {"loss": step})}), file=log)
    if case.ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
