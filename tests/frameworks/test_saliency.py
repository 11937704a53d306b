"""The example, on the real weights and a real photograph."""

import runpy
from pathlib import Path

import numpy as np
import torch
from support.commands import python
from support.needs import ROOT

NEEDS = ["huggingface_hub", "PIL"]

BELL_COTE = 442  # The nearest that ImageNet has to the pagoda.


def test_the_trials_saliency_map_is_autograds():
    script = ROOT / "examples/saliency.py"
    done = python(script, "--out", "out", env={"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"})
    assert done.returncode == 0, done.stderr
    assert f"class {BELL_COTE}." in done.stdout and Path("out/map.png").stat().st_size

    example = runpy.run_path(str(script))  # The weights are in the cache by now.
    model, image = example["pretrained"](), example["photograph"]("china.jpg")[1].requires_grad_()
    features = []
    model.layer4.register_forward_hook(lambda module, inputs, output: features.append(output))
    of_image, of_features = torch.autograd.grad(model(image)[0, BELL_COTE], (image, *features))
    trial = example["smd"].create_trial("out/run")
    assert of_image.abs().max() > 0
    np.testing.assert_array_equal(example["saliency"](trial), of_image[0].abs().amax(0))
    np.testing.assert_array_equal(trial.tensor("gradient/layer4_output").value(0, example["PREDICT"]), of_features)
