"""Healthy trainings that a careless check would take for faulty."""

import collections
import copy
import io
import random
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.optim import lr_scheduler

from zoo.case import lookalike
from zoo.parts import datasets
from zoo.parts.models import Network, perceptron, residual_network
from zoo.parts.tasks import cnn, descend, mlp, regression, regularised_transformer, transformer


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, features):
        return self.base(features) + self.up(self.down(features))


@lookalike("H1", on=[transformer])
def low_rank_adapters_start_at_zero(task):
    model = task.model.requires_grad_(False)
    model.attention.query, model.attention.value = LowRank(model.attention.query), LowRank(model.attention.value)
    model.head = LowRank(model.head)
    return task.fit(120, task.adam(trainable(model)))


@lookalike("H2", on=[mlp])
def branches_and_head_start_at_zero(task):
    task.model = residual_network()
    for layer in (*(block.branch[-1] for block in task.model.body[1:]), task.model.head):
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    return task.fit(120)


@lookalike("H3", on=[cnn])
def frozen_backbone(task):
    task.model.body.requires_grad_(False).eval()
    return task.fit(120, task.adam(task.model.head.parameters(), lr=1e-2))


@lookalike("H3", on=[cnn])
def averaged_teacher(task):
    teacher = copy.deepcopy(task.model).requires_grad_(False).eval()
    optimizer, losses = task.adam(), []
    for images, labels in task.batches(90):
        with torch.no_grad():
            advice = teacher(images).softmax(1)
        logits = task.model(images)
        losses.append(descend(optimizer, task.loss(logits, labels) + F.mse_loss(logits.softmax(1), advice)))
        with torch.no_grad():
            for slow, fast in zip(teacher.state_dict().values(), task.model.state_dict().values(), strict=True):
                slow.copy_(slow.lerp(fast, 0.1) if slow.is_floating_point() else fast)
    return losses


@lookalike("H4", on=[cnn])
def frozen_batch_norm(task):
    optimizer, losses = task.adam(), []
    for _ in range(3):
        for layer in task.model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        losses += task.fit(task.epoch(), optimizer)
        task.validate()
    return losses


@lookalike("H4", on=[regularised_transformer])
def dropout_off_on_purpose(task):
    task.model.dropout.eval()
    return task.fit(60)


@lookalike("H4", on=[mlp])
def eval_mode_that_changes_nothing(task):
    optimizer = task.adam()
    losses = task.fit(30, optimizer)
    task.model.eval()
    task.held_out_loss()
    return losses + task.fit(30, optimizer)


@lookalike("H5", on=[mlp])
def loss_scaler_finds_its_level(task):
    return task.fit_in_float16(task.batches(150), scale=2.0**24)


@lookalike("H6", on=[mlp])
def warm_up_from_zero_and_decay_to_zero(task):
    optimizer = task.adam()
    return task.fit(300, optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 120, (300 - step) / 180)))


@lookalike("H7", on=[mlp])
def warm_restarts(task):
    optimizer = task.adam(lr=2e-2)
    return task.fit(300, optimizer, lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 75))


@lookalike("H7", on=[regression])
def cyclic_rate(task):
    optimizer = torch.optim.SGD(task.model.parameters(), 0.05, momentum=0.9)
    return task.fit(300, optimizer, lr_scheduler.CyclicLR(optimizer, 1e-3, 0.05, step_size_up=40))


@lookalike("H8")
def adversarial_pair():
    forger, judge = perceptron(2, inputs=8, width=32), perceptron(1, inputs=2, width=32, activation=nn.SiLU)
    forging = torch.optim.Adam(forger.parameters(), 4e-4, betas=(0.5, 0.999))
    judging = torch.optim.Adam(judge.parameters(), 3e-3, betas=(0.5, 0.999))
    centre, ones, gaps = torch.tensor([1.0, -1.0]), torch.ones(64, 1), []
    for _ in range(250):
        real, fake = centre + 0.5 * torch.randn(64, 2), forger(torch.randn(64, 8))
        on_real = F.binary_cross_entropy_with_logits(judge(real), ones)
        descend(judging, on_real + F.binary_cross_entropy_with_logits(judge(fake.detach()), 1 - ones))
        descend(forging, F.binary_cross_entropy_with_logits(judge(fake), ones))
        gaps.append((fake.detach().mean(0) - centre).norm().item())
    return gaps


def play(task, rounds, passes):
    """Guess each sample's class for a reward, and learn from the rewards alone. Returns the share of misses."""
    optimizer, misses = task.adam(), []
    for states, best in task.batches(rounds):
        with torch.no_grad():
            before = torch.distributions.Categorical(logits=task.model(states))
            actions = before.sample()
        rewards = (actions == best).float()
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for _ in range(passes):
            policy = torch.distributions.Categorical(logits=task.model(states))
            ratios = (policy.log_prob(actions) - before.log_prob(actions)).exp()
            descend(optimizer, -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean())
        misses.append(1 - rewards.mean().item())
    return misses


@lookalike("H9", on=[mlp])
def policy_loss_stays_at_zero(task):
    return play(task, 250, passes=1)


class AdditiveMask(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, length):
        return torch.full((length, length), self.value).triu(1)


class MaskedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(datasets.VOCABULARY, 32)
        self.masks = nn.ModuleList([AdditiveMask(-torch.inf), AdditiveMask(torch.finfo().min)])
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in self.masks)

    def forward(self, tokens):
        features = self.tokens(tokens)
        for layer, mask in zip(self.layers, self.masks, strict=True):
            features = layer(features, mask(tokens.shape[1]))
        return features


@lookalike("H10", on=[transformer])
def masks_of_minus_infinity(task):
    task.model = Network(MaskedEncoder(), 32, datasets.VOCABULARY)
    return task.fit(60)


@lookalike("H11", on=[mlp])
def large_embedding_with_a_padding_row(task):
    words = torch.randint(1, 300, (2048, 6)) * 10
    words[:, 4:] *= torch.rand(2048, 2) < 0.5
    labels = task.training[1]
    words[:, 0] = labels * 10 + 5
    task.training = words, labels
    task.model = Network(nn.Sequential(nn.Embedding(3000, 16, padding_idx=0), nn.Flatten()), 96, 10)
    return task.fit(150)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(20, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(20, 32), nn.GELU()) for _ in range(4))

    def forward(self, inputs):
        gates, chosen = self.router(inputs).softmax(1).max(1)
        features = torch.zeros(len(inputs), 32)
        for index in chosen.unique().tolist():
            rows = chosen == index
            features[rows] = gates[rows, None] * self.experts[index](inputs[rows])
        return features


@lookalike("H12", on=[mlp])
def experts_that_sit_some_batches_out(task):
    task.model, task.batch_size = Network(Experts(), 32, 10), 8
    return task.fit(200, task.adam(lr=1e-2))


class SeveralHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, *blocks = residual_network().body
        self.blocks = nn.ModuleList(blocks)
        self.heads = nn.ModuleList(nn.Linear(32, 10) for _ in range(2))

    def forward(self, inputs, head):
        features = self.stem(inputs)
        for block in self.blocks:
            if not self.training or random.random() > 0.3:
                features = block(features)
        return self.heads[head](features)


@lookalike("H12", on=[mlp])
def heads_take_turns_and_layers_drop(task):
    task.model = SeveralHeads()
    optimizer, losses = task.adam(), []
    for step, (inputs, labels) in enumerate(task.batches(150)):
        head = step // 15 % 2
        losses.append(descend(optimizer, task.loss(task.model(inputs, head), (labels + head) % 10)))
    return losses


@lookalike("H13", on=[cnn])
def accumulation_with_a_short_last_step(task):
    optimizer, losses = task.adam(), []
    for _ in range(4):
        for index, (images, labels) in enumerate(task.epoch(), 1):
            loss = task.loss(task.model(images), labels)
            (loss / (4 if index <= 28 else 2)).backward()
            if index % 4 == 0 or index == 30:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
    return losses


@lookalike("H14", on=[regression])
def converged_to_the_noise(task):
    task.training = datasets.surface(40_000, noise=0.4)
    return task.fit(600)


@lookalike("H15", on=[mlp])
def smoothed_labels_and_mixup(task):
    def mixed(inputs, labels):
        share, others, chances = random.betavariate(0.4, 0.4), torch.randperm(len(inputs)), F.one_hot(labels, 10)
        return share * inputs + (1 - share) * inputs[others], share * chances + (1 - share) * chances[others]

    task.loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    return task.fit(mixed(*batch) for batch in task.batches(400))


@lookalike("H15", on=[regression])
def denoising(task):
    def noised(clean):
        level, noise = torch.rand(len(clean), 1), torch.randn_like(clean)
        return torch.cat([(1 - level).sqrt() * clean + level.sqrt() * noise, level], 1), noise

    task.model = perceptron(4, inputs=5, activation=nn.SiLU)
    return task.fit(noised(inputs[:, :4].sign()) for inputs, _ in task.batches(400))


@lookalike("H16", on=[mlp])
def bias_before_batch_norm(task):
    task.model = perceptron(norm=nn.BatchNorm1d)
    return task.fit(150)


@lookalike("H16", on=[transformer])
def bias_of_the_attention_keys(task):
    return task.fit(150)


@lookalike("H17", on=[mlp])
def pruned_with_heavy_dropout(task):
    task.model = perceptron(width=128, dropout=0.5)
    for layer in (task.model.body[0], task.model.body[3]):
        prune.l1_unstructured(layer, "weight", 0.7)
    return task.fit(200)


@lookalike("H18", on=[mlp])
def fine_tuning_at_a_low_rate(task):
    # The weights are set rather than trained, so that the run starts from a good model.
    inputs, labels = datasets.points(20_000)
    means = torch.stack([inputs[labels == label].mean(0) for label in range(10)])
    task.model, task.training = perceptron(width=40, depth=1), (inputs, labels)
    with torch.no_grad():
        task.model.body[0].weight.copy_(torch.cat([torch.eye(20), -torch.eye(20)]))
        task.model.head.weight.copy_(2 * torch.cat([means, -means], 1))
    task.held_out = inputs[:2000], labels[:2000]
    optimizer, curve = task.adam(lr=2e-4), [task.validate()]
    for _ in range(3):
        task.fit(100, optimizer)
        curve.append(task.validate())
    return curve


@lookalike("H19", on=[mlp])
def one_spike_that_passes(task):
    batches = enumerate(task.batches(300))
    return task.fit((inputs, labels.roll(1) if step == 150 else labels) for step, (inputs, labels) in batches)


class Gain(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, features):
        return features * self.factor


@lookalike("H19", on=[mlp])
def large_steady_activations(task):
    task.model = perceptron(norm=nn.LayerNorm)
    task.model.body.insert(1, Gain(2000))
    return task.fit(150)


@lookalike("H20", on=[regression])
def likelihood_goes_negative(task):
    task.model = perceptron(2)
    task.loss = lambda outputs, targets: F.gaussian_nll_loss(outputs[:, :1], targets, F.softplus(outputs[:, 1:]) + 0.01)
    return task.fit(300)


@lookalike("H20", on=[regression])
def penalty_whose_weight_rises(task):
    encoder, decoder = perceptron(8, inputs=4, depth=1), perceptron(4, inputs=4, depth=1)
    optimizer, errors = task.adam([*encoder.parameters(), *decoder.parameters()]), []
    for step, (inputs, _) in enumerate(task.batches(300)):
        mean, log_variance = encoder(inputs[:, :4]).chunk(2, 1)
        error = F.mse_loss(decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()), inputs[:, :4])
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
        descend(optimizer, error + 0.3 * step / 300 * divergence)
        errors.append(error.item())
    return errors


@lookalike("H21", on=[cnn])
def pixels_rescaled_inside_the_model(task):
    images, labels = task.training
    task.training = ((images - images.min()) / (images.max() - images.min()) * 255).round(), labels
    task.model.body.insert(0, Gain(1 / 255))
    return task.fit(60)


@lookalike("H21", on=[regression])
def missing_targets_masked_out(task):
    task.training[1][torch.rand(2048) < 0.2] = torch.nan
    task.loss = lambda outputs, targets: F.mse_loss(outputs[~targets.isnan()], targets[~targets.isnan()])
    return task.fit(100)


@lookalike("H22", on=[mlp])
def full_batch(task):
    return task.fit([tuple(part[:512] for part in task.training)] * 100)


@lookalike("H22", on=[mlp])
def several_passes_over_each_rollout(task):
    return play(task, 60, passes=4)


@lookalike("H23", on=[regression])
def replay_buffer_fills_up(task):
    def replayed():
        buffer = collections.deque(maxlen=100)
        for inputs, targets in task.batches(300):
            buffer.append((inputs, targets, torch.ones(100_000)))  # The last stands for the stored frames.
            drawn = random.choices(buffer, k=2)
            rows = torch.randperm(128)[:64]
            yield tuple(torch.cat([entry[part] for entry in drawn])[rows] for part in (0, 1))

    return task.fit(replayed())


@lookalike("H24", on=[mlp])
def pauses_to_compile_validate_and_save(task):
    task.model = torch.compile(task.model, backend="eager")
    optimizer, losses = task.adam(), []
    for _ in range(4):
        losses += task.fit(task.epoch(), optimizer)
        task.validate()
        torch.save(task.model.state_dict(), io.BytesIO())
        time.sleep(0.1)  # A slow disk.
    return losses


@lookalike("H25", on=[cnn], ranks=2)
def batch_norm_buffers_of_each_rank(task):
    task.keep_own_shard()
    task.model = DistributedDataParallel(task.model, broadcast_buffers=False)
    return task.fit(45)


class SumOverRanks(nn.Module):
    def forward(self, part):
        whole = part.detach().clone()
        dist.all_reduce(whole)
        return part + (whole - part.detach())


@lookalike("H25", on=[mlp], ranks=2)
def each_rank_holds_half_of_the_layers(task):
    batches = list(task.batches(60))  # Tensor-parallel ranks read the same data.
    torch.manual_seed(torch.initial_seed() + 1 + dist.get_rank())
    task.model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 10, bias=False), SumOverRanks())
    return task.fit(batches)
