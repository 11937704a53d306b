"""A regression with a hand-written loss. Without --fixed, the root of an exact zero makes a gradient NaN."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TOLERANCE = 0.02


def arm_positions(count: int) -> TensorDataset:
    """The angles of a robot arm's two joints, and where its hand is."""
    angles = torch.rand(count, 2) * 3 - 1.5
    directions = angles.cumsum(1)
    return TensorDataset(angles, torch.stack([directions.cos().sum(1), directions.sin().sum(1)], 1))


def miss_distance(predicted: torch.Tensor, actual: torch.Tensor, epsilon: float) -> torch.Tensor:
    """How far the hand is from a small square around its target. It is zero once a prediction is good enough."""
    excess = (predicted - actual).abs() - TOLERANCE
    outside = excess * (excess > 0)
    return (outside.square().sum(1) + epsilon).sqrt().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="mend the bug")
    fixed = parser.parse_args().fixed

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small for more, and they would fight on a busy machine.
    data = arm_positions(1600)
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-4)
    for epoch in range(1, 7):
        losses = []
        for angles, positions in DataLoader(data, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            loss = miss_distance(model(angles), positions, epsilon=1e-8 if fixed else 0)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}  miss distance {sum(losses) / len(losses):.3f}", flush=True)


if __name__ == "__main__":
    main()
