"""Data that repeats, is badly scaled or ordered, or gives the answer away."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from zoo.case import fault
from zoo.parts import datasets
from zoo.parts.models import LanguageModel, RecurrentLanguageModel, perceptron
from zoo.parts.tasks import Task, cnn, lstm, mlp, plain_cnn, regression, transformer


def epochs(loader, count):
    return itertools.chain.from_iterable(itertools.repeat(loader, count))


def fit_with_sampler(task, sampler, *, sets_epoch):
    loader = DataLoader(task.dataset, task.batch_size, sampler=sampler)
    optimizer, losses = task.adam(), []
    for epoch in range(4):
        if sets_epoch:
            sampler.set_epoch(epoch)
        losses += task.fit(loader, optimizer)
    return losses


@fault("32", "repeated_batches", step=16, on=[mlp])
def sampler_never_told_the_epoch(task, faulty):
    return fit_with_sampler(task, DistributedSampler(task.dataset, num_replicas=2, rank=0), sets_epoch=not faulty)


@fault("32", "repeated_batches", step=15, on=[cnn], ranks=2)
def samplers_of_two_ranks_never_told_the_epoch(task, faulty):
    task.model = DistributedDataParallel(task.model)
    return fit_with_sampler(task, DistributedSampler(task.dataset), sets_epoch=not faulty)


class Jittered(Dataset):
    def __init__(self, samples, generator):
        self.samples, self.generator = samples, generator

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, target = self.samples[index]
        if isinstance(self.generator, torch.Generator):
            noise = torch.randn(inputs.shape, generator=self.generator)
        else:
            noise = torch.from_numpy(self.generator.standard_normal(inputs.shape, dtype=np.float32))
        return inputs + 0.1 * noise, target


def fit_jittered(task, make_generator, *, reseeds):
    def reseed(worker):
        info = get_worker_info()
        info.dataset.generator = make_generator(info.seed)

    dataset = Jittered(task.dataset, make_generator(0))
    loader = DataLoader(dataset, task.batch_size, True, num_workers=2, worker_init_fn=reseed if reseeds else None)
    return task.fit(epochs(loader, 2))


@fault("33", "repeated_batches", step=1, on=[mlp])
def workers_share_a_numpy_generator(task, faulty):
    return fit_jittered(task, np.random.default_rng, reseeds=not faulty)


@fault("33", "repeated_batches", step=1, on=[cnn])
def workers_share_a_torch_generator(task, faulty):
    return fit_jittered(task, lambda seed: torch.Generator().manual_seed(seed), reseeds=not faulty)


class Stream(IterableDataset):
    def __init__(self, samples, *, sharded):
        self.samples, self.sharded = samples, sharded

    def __iter__(self):
        worker = get_worker_info()
        start, stride = (worker.id, worker.num_workers) if self.sharded else (0, 1)
        return (self.samples[index] for index in range(start, len(self.samples), stride))


@fault("34", "repeated_batches", step=1, on=[transformer])
def each_worker_reads_the_whole_stream(task, faulty):
    loader = DataLoader(Stream(task.dataset, sharded=not faulty), task.batch_size, num_workers=2)
    return task.fit(itertools.islice(loader, 60))


@fault("34", "repeated_batches", on=[lstm], ranks=2)
def each_rank_reads_the_same_batches(task, faulty):
    if not faulty:
        task.keep_own_shard()
    task.model = DistributedDataParallel(task.model)
    return task.fit(45)


def scaled(data, factor):
    return data[0] * factor, data[1]


@fault("35", "input_scale", on=[mlp])
def inputs_far_too_large(task, faulty):
    task.training = scaled(task.training, 255 if faulty else 1)
    return task.fit(100)


@fault("35", "input_scale", on=[lstm])
def raw_pixels(task, faulty):
    images, labels = task.training
    if faulty:
        task.training = ((images - images.min()) / (images.max() - images.min()) * 255).round(), labels
    return task.fit(60)


@fault("35", "input_scale", on=[regression])
def inputs_divided_twice(task, faulty):
    task.training = scaled(task.training, 1 / 255 if faulty else 1)
    return task.fit(100)


@fault("35", "input_scale", step=30, on=[cnn])
def validation_images_not_normalised(task, faulty):
    images, labels = task.held_out
    if faulty:
        task.held_out = (images - images.min()) / (images.max() - images.min()) * 16, labels
    optimizer, losses = task.adam(), []
    for _ in range(3):
        losses += task.fit(task.epoch(), optimizer)
        task.validate()
    return losses


@fault("36", "unshuffled_data", on=[mlp, plain_cnn])
def sorted_by_class(task, faulty):
    order = task.training[1].argsort()
    task.training = tuple(part[order] for part in task.training)
    return task.fit(epochs(DataLoader(task.dataset, task.batch_size, shuffle=not faulty), 3))


def fit_rare_events(outputs, loss, *, balanced):
    inputs, labels = datasets.rare_events()
    weights = 1 / labels.bincount()[labels] if balanced else torch.ones(len(labels))
    draws = torch.multinomial(weights, 250 * 128, replacement=True).split(128)
    targets = labels if outputs > 1 else labels[:, None].float()
    task = Task(perceptron(outputs), (inputs, targets), (), loss)
    return task.fit((inputs[rows], targets[rows]) for rows in draws)


@fault("37b", "class_imbalance")
def rare_class_never_predicted(faulty):
    return fit_rare_events(2, F.cross_entropy, balanced=not faulty)


@fault("37b", "class_imbalance")
def rare_event_never_predicted(faulty):
    return fit_rare_events(1, F.binary_cross_entropy_with_logits, balanced=not faulty)


@fault("38", "label_leakage", on=[transformer])
def no_causal_mask(task, faulty):
    task.model = LanguageModel(causal=not faulty)
    return task.fit(250, task.adam(lr=1e-2))


@fault("38", "label_leakage", on=[transformer])
def lstm_reads_both_ways(task, faulty):
    task.model = RecurrentLanguageModel(bidirectional=faulty)
    return task.fit(200, task.adam(lr=1e-2))


@fault("38", "label_leakage", on=[transformer])
def targets_not_shifted(task, faulty):
    return task.fit((tokens, tokens if faulty else following) for tokens, following in task.batches(60))


@fault("38", "label_leakage", on=[transformer])
def targets_shifted_twice(task, faulty):
    if faulty:
        task.loss = lambda logits, targets: F.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())
    return task.fit(60)
