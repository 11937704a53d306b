"""Real process groups, made by `distribution=` or by the script."""

import pytest
from support.estimators import archive_members, estimator

import stepscope

DDP = """
import json, os, sys, torch
import torch.distributed as dist

hosts = json.loads(os.environ["SM_HOSTS"])
if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:
    os.environ["MASTER_ADDR"] = hosts[0]
    dist.init_process_group("gloo", rank=hosts.index(os.environ["SM_CURRENT_HOST"]), world_size=len(hosts))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(5):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(torch.randn(8, 4)), torch.zeros(8, 1)).backward()
    optimizer.step()
with open(f"{os.environ['SM_MODEL_DIR']}/{dist.get_rank()}", "w") as file:
    print(os.environ["SM_CURRENT_HOST"], *sys.argv[1:], end="", file=file)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("distribution", [None, {"torch_distributed": {"enabled": True}}], ids=["own", "torchrun"])
def test_two_hosts_train_as_two_ranks_of_one_run(distribution):
    job = estimator(DDP, instance_count=2, distribution=distribution, hyperparameters={"master": "x"}, rules=[])
    job.fit(logs=False)
    assert archive_members(job.model_data) == {"0": b"algo-1 --master x", "1": b"algo-2 --master x"}
    steps = stepscope.open(job.latest_training_job.name).steps()
    assert steps.groupby("worker", observed=True).size().to_dict() == {"rank0": 5, "rank1": 5}
