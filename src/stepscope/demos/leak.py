"""A tiny language model. Without --fixed, it has no causal mask, so it reads the token that it should predict."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY = 16
LENGTH = 16
STRIDES = torch.tensor([1, 4, 7, 11])


class LanguageModel(nn.Module):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 32)
        self.positions = nn.Embedding(LENGTH, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, VOCABULARY)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH) if causal else None

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        features = self.tokens(tokens) + self.positions(torch.arange(LENGTH))
        logits: torch.Tensor = self.head(self.block(features, self.mask))
        return logits


def write_text(count: int) -> torch.Tensor:
    """Each token is followed by one of four others, so no honest loss is under ln 4 = 1.39."""
    strides = STRIDES[torch.randint(len(STRIDES), (count, LENGTH + 1))]
    return (torch.randint(VOCABULARY, (count, 1)) + strides.cumsum(1)) % VOCABULARY


@torch.no_grad()
def share_of_valid_tokens(model: nn.Module) -> float:
    """Let the model write, with no future to read."""
    model.eval()
    text = torch.randint(VOCABULARY, (128, LENGTH))
    for position in range(1, LENGTH):
        text[:, position] = model(text)[:, position - 1].argmax(1)
    model.train()
    return torch.isin(text.diff() % VOCABULARY, STRIDES).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="mend the bug")
    fixed = parser.parse_args().fixed

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small for more, and they would fight on a busy machine.
    model = LanguageModel(causal=fixed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = DataLoader(TensorDataset(write_text(9600)), batch_size=32, shuffle=True)
    for step, (text,) in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3d}  loss {loss.item():.3f}", flush=True)
    print(f"valid tokens in generated text {share_of_valid_tokens(model):.1%}", flush=True)


if __name__ == "__main__":
    main()
