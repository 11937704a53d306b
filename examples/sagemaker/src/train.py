"""Trains a small CNN on the channels `train` and `valid`, alone or under torchrun. It knows nothing of stepscope."""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Digits(Dataset):
    def __init__(self, folder, latency=0.0):
        stored = np.load(Path(folder) / "digits.npz")
        self.images = (torch.tensor(stored["images"], dtype=torch.float32).unsqueeze(1) - 5) / 6
        self.labels = torch.tensor(stored["labels"])
        self.latency = latency

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.latency:
            time.sleep(self.latency)  # Stands for a file server's answer.
        return self.images[index], self.labels[index]


def network():
    features = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(64 * 8 * 8, 10))


def accuracy(model, digits):
    model.eval()
    with torch.no_grad():
        scores = model(digits.images)
    model.train()
    return (scores.argmax(1) == digits.labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--latency", type=float, default=0.0, help="seconds that each training sample takes to read")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small for more.
    training, validation = (
        Digits(os.environ["SM_CHANNEL_TRAIN"], options.latency),
        Digits(os.environ["SM_CHANNEL_VALID"]),
    )
    model = trained = network()
    sampler = None
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
        trained, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(training)
    loader = DataLoader(
        training,
        options.batch_size,
        shuffle=sampler is None,
        sampler=sampler,
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(options.epochs):
        if sampler is not None:
            sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(trained(images), labels).backward()
            optimizer.step()
        print(f"epoch {epoch}: accuracy {accuracy(model, validation):.3f}")

    if os.environ.get("RANK", "0") == "0":
        torch.save(model.state_dict(), Path(os.environ["SM_MODEL_DIR"]) / "model.pt")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
