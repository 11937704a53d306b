"""Values that overflow, are undefined or round away."""

import torch
import torch.nn.functional as F
from torch import nn

from zoo.case import fault, first_non_finite
from zoo.parts.datasets import LENGTH
from zoo.parts.models import perceptron
from zoo.parts.tasks import binary, cnn, descend, layer_norm_mlp, lstm, mlp, regression, regularised_mlp, transformer


def with_reading(batches, step, value):
    """The batches, with one feature of one sample overwritten, as by a failing sensor."""
    for index, (inputs, targets) in enumerate(batches):
        if index == step:
            inputs[7, 3] = value
        yield inputs, targets


@fault("1", "non_finite", step=12, on=[mlp])
def missing_value_in_one_sample(task, faulty):
    batches = with_reading(task.batches(40), 12, torch.nan)
    return task.fit((inputs if faulty else inputs.nan_to_num(), targets) for inputs, targets in batches)


@fault("1", "non_finite", on=[cnn])
def standardised_by_a_zero_spread(task, faulty):
    images, labels = task.training
    images = images - images.min()
    spread = images.std(0)  # Zero for the pixels that are blank in every image.
    task.training = (images - images.mean(0)) / (spread if faulty else spread.clamp(min=0.5)), labels
    return task.fit(30)


@fault("1", "non_finite", step=20, on=[regression])
def logarithm_of_a_zero_target(task, faulty):
    def batches():
        for step, (inputs, targets) in enumerate(task.batches(40)):
            prices = targets.exp()
            if step == 20:
                prices[5] = 0
            yield inputs, (prices if faulty else prices.clamp(min=0.01)).log()

    return task.fit(batches())


@fault("2", "non_finite", on=[lstm])
def logarithm_of_a_softmax(task, faulty):
    def loss(logits, labels):
        ruled_out = F.one_hot((labels + torch.randint(1, 10, labels.shape)) % 10, 10).bool()
        logits = logits.masked_fill(ruled_out, -1e4)
        logarithms = logits.softmax(1).log() if faulty else logits.log_softmax(1)
        return -(F.one_hot(labels, 10) * logarithms).sum(1).mean()

    task.loss = loss
    return task.fit(30)


@fault("2", "non_finite", step=first_non_finite, on=[binary])
def logarithm_of_a_saturated_sigmoid(task, faulty):
    def loss(logits, labels):
        chance = logits.sigmoid()
        return -(labels * chance.log() + (1 - labels) * (1 - chance).log()).mean()

    if faulty:
        task.loss = loss
    return task.fit(60, task.adam(lr=1e-2))


@fault("3", "non_finite", on=[cnn])
def root_of_a_zero_distance(task, faulty):
    def loss(logits, labels):
        squares = (logits[:, None] - logits[None]).pow(2).sum(2)
        distances = (squares if faulty else squares + 1e-6).sqrt()
        return F.cross_entropy(logits, labels) + 0.1 * (distances * (labels[:, None] == labels)).mean()

    task.loss = loss
    return task.fit(30)


@fault("3", "non_finite", step=15, on=[regression])
def root_in_the_unused_side_of_where(task, faulty):
    def softened(predictions, targets):
        errors = predictions - targets
        roots = (errors if faulty else errors.clamp(min=1)).sqrt()
        return torch.where(errors > 1, roots, errors.square()).mean()

    optimizer = task.adam()
    losses = task.fit(15, optimizer)
    task.loss = softened
    return losses + task.fit(25, optimizer)


@fault("4a", "non_finite", step=10, on=[transformer, mlp])
def batch_with_every_label_ignored(task, faulty):
    def batches():
        for step, (inputs, labels) in enumerate(task.batches(40)):
            labels = labels.masked_fill(torch.rand(labels.shape) < (1 if step == 10 else 0.2), -100)
            if faulty or (labels != -100).any():
                yield inputs, labels

    return task.fit(batches())


class RowAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Linear(8, 32)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.head = nn.Linear(8 * 32, 10)

    def forward(self, images, padding):
        rows = self.rows(images.squeeze(1))
        return self.head((rows + self.attention(rows, rows, rows, key_padding_mask=padding)[0]).flatten(1))


@fault("4b", "non_finite", step=8, on=[lstm])
def sample_that_is_all_padding(task, faulty):
    task.model = RowAttention()
    optimizer, losses = task.adam(lr=3e-3), []
    for step, (images, labels) in enumerate(task.batches(30)):
        lengths = torch.randint(5, 9, (len(images), 1))
        if step == 8:
            lengths[3] = 0
        padding = torch.arange(8) >= (lengths if faulty else lengths.clamp(min=1))
        losses.append(descend(optimizer, task.loss(task.model(images, padding), labels)))
    return losses


@fault("4b", "non_finite", step=14, on=[transformer])
def left_padding_under_a_causal_mask(task, faulty):
    optimizer, losses = task.adam(), []
    for step, (tokens, targets) in enumerate(task.batches(40)):
        padding = torch.zeros_like(tokens, dtype=torch.bool)
        padding[0, :3] = step >= 14
        hidden = task.model.future | padding[:, None, None, :]
        if not faulty:
            hidden = hidden & ~torch.eye(LENGTH, dtype=torch.bool)
        losses.append(descend(optimizer, task.loss(task.model(tokens, hidden), targets.masked_fill(padding, -100))))
    return losses


@fault("5", "non_finite", step=20, on=[regularised_mlp])
def overflow_poisons_batch_norm(task, faulty):
    batches = with_reading(task.batches(40), 20, 1e6)
    losses = task.fit_in_float16((inputs if faulty else inputs.clamp(-5, 5), labels) for inputs, labels in batches)
    task.validate()
    return losses


@fault("5", "non_finite", step=15, on=[regression])
def sentinel_poisons_batch_norm(task, faulty):
    task.model = perceptron(1, norm=nn.BatchNorm1d)
    batches = with_reading(task.batches(40), 15, 1e30)
    losses = task.fit((inputs if faulty else inputs.clamp(-5, 5), targets) for inputs, targets in batches)
    task.validate()
    return losses


def cast(batches, dtype):
    return ((inputs.to(dtype) if inputs.is_floating_point() else inputs, labels) for inputs, labels in batches)


@fault("6", "non_finite", on=[mlp, transformer])
def adam_on_float16_weights(task, faulty):
    if not faulty:
        return task.fit_in_float16(task.batches(30))
    task.model.half()
    return task.fit(cast(task.batches(30), torch.float16))


@fault("7", "precision_loss", on=[layer_norm_mlp, transformer])
def updates_round_away_in_bfloat16(task, faulty):
    batches = task.batches(120)
    if faulty:
        task.model.bfloat16()
        batches = cast(batches, torch.bfloat16)
    optimizer, losses = torch.optim.AdamW(task.model.parameters(), 5e-4), []
    for inputs, labels in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=not faulty):
            loss = task.loss(task.model(inputs).float(), labels)
        losses.append(descend(optimizer, loss))
    return losses


@fault("8", "loss_scale_collapse", on=[mlp])
def inputs_beyond_float16(task, faulty):
    return task.fit_in_float16((inputs * 1e6 if faulty else inputs, labels) for inputs, labels in task.batches(80))


class Sharpen(nn.Module):
    """A layer whose result is small, but whose intermediate values are too large for float16."""

    def __init__(self, in_float32):
        super().__init__()
        self.in_float32 = in_float32

    def forward(self, features):
        features = features.float() if self.in_float32 else features
        return F.layer_norm(features * 1e6, features.shape[-1:])


@fault("8", "loss_scale_collapse", on=[regression])
def layer_overflows_in_float16(task, faulty):
    task.model.body.insert(1, Sharpen(in_float32=not faulty))
    return task.fit_in_float16(task.batches(80))
