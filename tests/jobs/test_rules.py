"""Rules find the faults of unmodified scripts in real jobs, and act on them."""

import json

import pytest
from support.commands import write
from support.estimators import VERSIONS

from stepscope.compat import sagemaker
from stepscope.compat.sagemaker.debugger import CollectionConfig, ProfilerRule, Rule, rule_configs
from stepscope.compat.sagemaker.pytorch import PyTorch
from stepscope.compat.smdebug.trials import create_trial

# It learns its random labels by heart. One branch is dead, and at the very end a batch is spoiled.
FAULTY = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.live = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
        self.dead = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
        nn.init.constant_(self.dead[0].bias, -50)

    def forward(self, x):
        return self.live(x) + self.dead(x)

torch.manual_seed(0)
model, criterion = Net(), nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
train, valid = ((torch.randn(64, 16), torch.randint(4, (64,))) for _ in range(2))
for step in range(61):
    optimizer.zero_grad()
    criterion(model(train[0] / (step < 60)), train[1]).backward()
    optimizer.step()
    if step % 10 == 9:
        with torch.no_grad():
            criterion(model(valid[0]), valid[1])
"""
STUCK = """
import time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0)
for step in range(40):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(torch.ones(8, 4)), torch.ones(8, 1)).backward()
    optimizer.step()
time.sleep(600)
"""
CUSTOM = """
import dataclasses, os
import smdebug.rules, stepscope.rules

class LargeWeights(smdebug.rules.Rule):
    def __init__(self, base_trial, threshold=10.0):
        super().__init__(base_trial)
        self.threshold = float(threshold)

    def invoke_at_step(self, step):
        return self.base_trial.tensor("Net_live.2.weight").reduction_value(step, "max", abs=True) > self.threshold

@dataclasses.dataclass
class Dying(stepscope.rules.Rule):
    code: int = 0

    def observe(self, new):
        os._exit(self.code)

    def findings(self):
        return []
"""


def trained(script, *rules):
    job = PyTorch(str(write("train.py", script)), rules=list(rules), **VERSIONS)
    job.fit(logs="None")
    summary = job.latest_training_job.rule_job_summary()
    return job, {
        each["RuleConfigurationName"]: (each["RuleEvaluationStatus"], each.get("StatusDetails")) for each in summary
    }


def test_each_of_many_rules_has_its_verdict_and_output_when_the_job_ends():
    source = str(write("mine.py", CUSTOM))
    expected = {
        "vanishing_gradient": "IssuesFound", "exploding_tensor": "IssuesFound", "dead_relu": "IssuesFound",
        "overfit": "IssuesFound", "loss_not_decreasing": "NoIssuesFound", "saturated_activation": "NoIssuesFound",
        "stalled_training_rule": "NoIssuesFound", "class_imbalance": "NoIssuesFound",
        "check_input_images": "NoIssuesFound", "nlp_sequence_ratio": "Error", "tree_depth": "Error",
    }  # fmt: skip
    weights = [CollectionConfig("weights", {"save_interval": "20"})]
    job, found = trained(
        FAULTY,
        *(Rule.sagemaker(getattr(rule_configs, name)(), name=name) for name in expected),
        Rule.custom(
            "large",
            "image",
            "ml.t3",
            1,
            source,
            "LargeWeights",
            rule_parameters={"threshold": "0.13"},
            collections_to_save=weights,
        ),
        ProfilerRule.custom("dying", "image", "ml.t3", 1, source, "Dying", rule_parameters={"code": 7}),
        ProfilerRule.sagemaker(rule_configs.LowGPUUtilization()),
        ProfilerRule.sagemaker(rule_configs.ProfilerReport()),
    )
    assert job.latest_training_job.describe()["TrainingJobStatus"] == "Completed"
    assert {name: found[name][0] for name in expected} == expected
    assert "rule ExplodingTensor at step 60 " in found["exploding_tensor"][1]
    weight = create_trial(job.latest_job_debugger_artifacts_path()).tensor("Net_live.2.weight")
    first = next(step for step in weight.steps() if abs(weight.value(step)).max() > 0.13)
    assert first > 0 and f"rule LargeWeights at step {first} " in found["large"][1]
    assert found["dying"] == ("Error", "AlgorithmError: The rule Dying failed: its process exited with code 7.")
    assert found["LowGPUUtilization"][0] == "NoIssuesFound" and "nothing to judge" in found["LowGPUUtilization"][1]

    session, name = sagemaker.Session(), job.latest_training_job.name
    keys = session.list_s3_files(session.default_bucket(), f"{name}/rule-output")
    files = {key.rpartition("/")[2]: session.read_s3_file(session.default_bucket(), key) for key in keys}
    assert keys[0] == f"{name}/rule-output/ProfilerReport/profiler-output/profiler-report.html" and len(keys) == 14
    assert "non_finite" in files["profiler-report.html"]
    assert json.loads(files["OverallSystemUsage.json"])["Details"]["CPU"]["algo-1"]["max"] > 0
    assert json.loads(files["StepOutlier.json"])["Datapoints"] == pytest.approx(65, abs=10)


def test_a_flat_loss_is_found_and_a_stalled_job_is_stopped():
    often = [CollectionConfig("losses", {"save_interval": "5"})]
    job, found = trained(
        STUCK,
        Rule.sagemaker(
            rule_configs.loss_not_decreasing(), collections_to_save=often, actions=rule_configs.Email("a@b.com")
        ),
        Rule.sagemaker(
            rule_configs.stalled_training_rule(),
            rule_parameters={"threshold": "2"},
            actions=rule_configs.StopTraining(),
        ),
    )
    assert job.latest_training_job.describe()["TrainingJobStatus"] == "Stopped"
    assert "at step 9 " in found["LossNotDecreasing"][1] and "at step 39 " in found["StalledTrainingRule"][1]
