"""The example, on the real weights and real photographs."""

from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from support.commands import python
from support.needs import ROOT

NEEDS = ["huggingface_hub", "PIL"]

BELL_COTE = 442  # The nearest that ImageNet has to the pagoda.


def test_the_maps_of_the_predictor_and_of_the_live_trial_are_autograds(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPSCOPE_HOME", str(tmp_path / "home"))
    done = python(ROOT / "examples/saliency_endpoint.py", env={"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"})
    assert done.returncode == 0, done.stderr
    assert f"class {BELL_COTE}." in done.stdout and done.stdout.count("same map: True") == 2
    assert Path("china-map.png").stat().st_size

    monkeypatch.syspath_prepend(ROOT / "examples")
    example, saliency = import_module("saliency_endpoint"), import_module("saliency")
    model, predictor = saliency.pretrained(), example.deploy()  # The weights are in the cache by now.
    try:
        trial = example.create_trial(example.tensors_uri())
        for step, name in enumerate(("flower.jpg", "china.jpg"), start=2):  # The first deployment made two steps.
            image = saliency.photograph(name)[1]
            served = predictor.predict(image.numpy())
            (gradient,) = torch.autograd.grad(model(image.requires_grad_()).max(), image)
            assert gradient.abs().max() > 0 and trial.steps(saliency.PREDICT) == list(range(step + 1))
            np.testing.assert_array_equal(served, gradient[0].abs().amax(0))
            np.testing.assert_array_equal(saliency.saliency(trial, step), served)
            np.testing.assert_array_equal(trial.tensor("gradient/image").value(step, saliency.PREDICT), gradient)
    finally:
        predictor.delete_endpoint()
