"""A small CNN whose pictures lie on a slow file server. Without --fixed, the training fetches them itself."""

import argparse
import time
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASSES = 4


def download(index: int) -> torch.Tensor:
    time.sleep(0.002)  # Stands for the server's answer.
    picture = torch.randn(1, 32, 32, generator=torch.Generator().manual_seed(index))
    picture[:, index % CLASSES :: CLASSES] += 0.2
    return picture


class Pictures(Dataset[tuple[torch.Tensor, int]]):
    def __len__(self) -> int:
        return 9600

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return download(index), index % CLASSES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="mend the bug")
    fixed = parser.parse_args().fixed

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small for more, and they would fight on a busy machine.
    features = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 32 * 32, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores, but they mostly wait.
    loader = DataLoader(Pictures(), batch_size=32, shuffle=True, num_workers=5 if fixed else 0)
    for step, (pictures, labels) in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3d}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
