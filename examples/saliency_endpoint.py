"""Saliency maps from a deployed ResNet-18: through the predictor, and from the trial that its hook records.

    pip install huggingface_hub pillow safetensors scikit-learn
    python examples/saliency_endpoint.py

It writes china-map.png and flower-map.png. This file is also the endpoint's inference script.
"""

import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import saliency  # It calls stepscope.compat.install(), so it comes first.
import torch

# isort: split
import sagemaker
from sagemaker.pytorch import PyTorchModel
from smdebug.trials import create_trial


def tensors_uri():
    return f"s3://{sagemaker.Session().default_bucket()}/saliency/tensors"


def model_fn(model_dir):
    model = saliency.ResNet().eval()
    model.load_state_dict(torch.load(f"{model_dir}/model.pt"))
    return model, saliency.watch(model, tensors_uri())


def transform_fn(loaded, body, content_type, accept):
    model, hook = loaded
    image = torch.from_numpy(np.load(io.BytesIO(body))).requires_grad_()
    hook.image_gradients(image)
    model.zero_grad()
    model(image).max().backward()
    np.save(answer := io.BytesIO(), image.grad[0].abs().amax(0))
    return answer.getvalue(), "application/x-npy"


def deploy():
    with tempfile.TemporaryDirectory() as folder:
        torch.save(saliency.pretrained().state_dict(), f"{folder}/model.pt")
        with tarfile.open(f"{folder}/model.tar.gz", "w:gz", compresslevel=1) as tar:
            tar.add(f"{folder}/model.pt", "model.pt")
        return PyTorchModel(f"{folder}/model.tar.gz", entry_point=__file__, dependencies=[saliency.__file__]).deploy()


def main():
    predictor = deploy()
    try:
        trial = create_trial(tensors_uri())
        for name in ("china", "flower"):
            pixels, image = saliency.photograph(f"{name}.jpg")
            served = predictor.predict(image.numpy())
            step = trial.steps(saliency.PREDICT)[-1]
            best = trial.tensor("fc_output_0").value(step, saliency.PREDICT).argmax()
            same = np.array_equal(served, saliency.saliency(trial, step))
            saliency.draw(pixels, served, file := Path(f"{name}-map.png"))
            print(f"ImageNet class {best}. See {file}. Step {step} of the trial has the same map: {same}.")
    finally:
        predictor.delete_endpoint()


if __name__ == "__main__":
    main()
