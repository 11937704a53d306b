"""An MLP on scikit-learn's 8x8 digits. Without --fixed, a schedule that counts epochs is stepped on each batch."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    pixels = torch.tensor(digits.data, dtype=torch.float32)[order] / 8 - 1
    labels = torch.tensor(digits.target)[order]
    return TensorDataset(pixels[:1440], labels[:1440]), TensorDataset(pixels[1440:], labels[1440:])


@torch.no_grad()
def evaluate(model: nn.Module, data: TensorDataset) -> tuple[float, float]:
    model.eval()
    pixels, labels = data.tensors
    logits = model(pixels)
    model.train()
    return nn.functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="mend the bug")
    fixed = parser.parse_args().fixed

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small for more, and they would fight on a busy machine.
    training, validation = load_data()
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.1)  # A tenth, every four epochs.
    for epoch in range(1, 11):
        for pixels, labels in DataLoader(training, batch_size=48, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pixels), labels)
            loss.backward()
            optimizer.step()
            if not fixed:
                scheduler.step()
        if fixed:
            scheduler.step()
        validation_loss, accuracy = evaluate(model, validation)
        if epoch % 2 == 0:
            print(f"epoch {epoch:2d}  validation loss {validation_loss:.3f}  accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
