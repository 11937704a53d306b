"""Which pixels make a ResNet-18 name a photograph as it does: a saliency map from a smdebug hook's gradients.

    pip install huggingface_hub pillow safetensors scikit-learn
    python examples/saliency.py --out saliency

It downloads the weights timm/resnet18.a1_in1k (47 MB), and writes saliency/map.png.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from torch import nn

import stepscope

stepscope.compat.install()

import smdebug.pytorch as smd  # noqa: E402

PREDICT = smd.modes.PREDICT


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)) for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class SaliencyHook(smd.Hook):
    """Saves the gradients of the image and of the layers' outputs, beside what any hook saves."""

    def image_gradients(self, image):
        image.register_hook(self.backward_hook("image"))

    def forward_hook(self, module, inputs, outputs):
        outputs.register_hook(self.backward_hook(f"{self.module_maps[module]}_output"))
        super().forward_hook(module, inputs, outputs)


def pretrained():
    model = ResNet()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def photograph(name):
    """Its middle as 224 by 224 pixels, and as the network's input."""
    whole = Image.fromarray(load_sample_image(name))
    margin = (whole.width - whole.height) // 2
    pixels = np.array(whole.resize((224, 224), box=(margin, 0, margin + whole.height, whole.height)))
    scaled = (torch.from_numpy(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    return pixels, scaled.permute(2, 0, 1)[None].contiguous()


def watch(model, out_dir):
    schedule = smd.SaveConfig({PREDICT: smd.SaveConfigMode(save_interval=1)})
    hook = SaliencyHook(out_dir, save_config=schedule, include_regex="image|ResNet_input|fc_output|layer4_output")
    hook.register_module(model)
    hook.set_mode(PREDICT)
    return hook


def record(model, image, out_dir):
    hook = watch(model, out_dir)
    hook.image_gradients(image.requires_grad_())
    model(image).max().backward()
    hook.close()


def saliency(trial, step=0):
    """For each pixel, how strongly the best class's score depends on it."""
    return np.abs(trial.tensor("gradient/image").value(step, PREDICT)[0]).max(axis=0)


def draw(pixels, found, file):
    grey = (255 * np.minimum(found / np.quantile(found, 0.99), 1)).astype(np.uint8)
    Image.fromarray(np.hstack([pixels, np.dstack([grey] * 3)])).save(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photo", choices=["china.jpg", "flower.jpg"], default="china.jpg")
    parser.add_argument("--out", type=Path, default=Path("saliency"), help="a new folder")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists already. Delete it, or choose another with --out.")
    pixels, image = photograph(arguments.photo)
    record(pretrained(), image, arguments.out / "run")

    trial = smd.create_trial(arguments.out / "run")
    draw(pixels, saliency(trial), arguments.out / "map.png")
    print(f"ImageNet class {trial.tensor('fc_output_0').value(0, PREDICT).argmax()}. See {arguments.out / 'map.png'}.")


if __name__ == "__main__":
    main()
