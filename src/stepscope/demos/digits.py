"""A small CNN on scikit-learn's 8x8 digits. Without --fixed, the loop never clears its gradients."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class DigitNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(64 * 4 * 4, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.features(images))
        return logits


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1)[order] / 8 - 1
    labels = torch.tensor(digits.target)[order]
    return TensorDataset(images[:1440], labels[:1440]), TensorDataset(images[1440:], labels[1440:])


@torch.no_grad()
def evaluate(model: nn.Module, data: TensorDataset) -> tuple[float, float]:
    model.eval()
    images, labels = data.tensors
    logits = model(images)
    model.train()
    return nn.functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="mend the bug")
    fixed = parser.parse_args().fixed

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small for more, and they would fight on a busy machine.
    training, validation = load_data()
    model = DigitNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for epoch in range(1, 13):
        for images, labels in DataLoader(training, batch_size=48, shuffle=True):
            if fixed:
                optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        validation_loss, accuracy = evaluate(model, validation)
        if epoch % 2 == 0:
            print(
                f"epoch {epoch:2d}  validation loss {validation_loss:.3f}  accuracy {accuracy:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
