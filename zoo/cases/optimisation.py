"""Rates, starts, decay and schedules that keep a sound loop from learning, and learning the wrong thing."""

import copy
import io

import torch
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

from zoo.case import fault
from zoo.parts import datasets
from zoo.parts.models import LanguageModel, perceptron, residual_network
from zoo.parts.tasks import cnn, lstm, mlp, plain_cnn, regression, split, transformer

NO_SIGNAL = ("vanishing_gradient", "saturated_activation", "dead_relu")


@fault("9", "exploding_tensor", "weight_update_ratio", on=[mlp])
def rate_far_too_high(task, faulty):
    return task.fit(60, SGD(task.model.parameters(), 50 if faulty else 0.3))


@fault("9", "exploding_tensor", "weight_update_ratio", step=30, on=[regression])
def rate_multiplied_instead_of_divided(task, faulty):
    optimizer = SGD(task.model.parameters(), 0.05, momentum=0.5)
    return task.fit(60, optimizer, lr_scheduler.MultiStepLR(optimizer, [30], 30 if faulty else 1 / 3))


@fault("10", *NO_SIGNAL, "weight_update_ratio", on=[mlp, plain_cnn])
def blow_up_kills_the_relus(task, faulty):
    return task.fit(150, task.adam(lr=0.5 if faulty else task.rate))


@fault("11a", "weight_update_ratio", on=[mlp, regression])
def rate_far_too_low(task, faulty):
    return task.fit(250, task.adam(lr=1e-7 if faulty else task.rate))


@fault("11b", "weight_update_ratio", on=[mlp, regression])
def gradients_below_adams_epsilon(task, faulty):
    loss = task.loss
    task.loss = lambda outputs, targets: loss(outputs, targets) * (1e-10 if faulty else 1)
    return task.fit(250)


@fault("12", *NO_SIGNAL, on=[mlp, regression])
def deep_stack_of_sigmoids(task, faulty):
    outputs = task.model.head.out_features
    task.model = perceptron(outputs, width=32, depth=12, activation=nn.Sigmoid) if faulty else residual_network(outputs)
    return task.fit(200, SGD(task.model.parameters(), 0.05))


@fault("13a", "poor_weight_initialization", on=[mlp])
def deep_network_with_unit_normal_weights(task, faulty):
    task.model = perceptron(depth=5)
    for layer in task.model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=1 if faulty else layer.in_features**-0.5)
    return task.fit(60)


@fault("13a", "poor_weight_initialization", on=[plain_cnn])
def all_positive_weights(task, faulty):
    if faulty:
        for parameter in task.model.parameters():
            nn.init.uniform_(parameter)
    return task.fit(60)


@fault("13b", "poor_weight_initialization", on=[mlp, plain_cnn])
def all_weights_zero(task, faulty):
    if faulty:
        for parameter in task.model.parameters():
            nn.init.zeros_(parameter)
    return task.fit(60)


@fault("14", "exploding_tensor", on=[transformer])
def attention_logits_grow(task, faulty):
    return task.fit(150, task.adam(lr=0.3 if faulty else task.rate))


@fault("14", "exploding_tensor", step=20, on=[transformer])
def attention_logits_grow_with_the_warm_up(task, faulty):
    task.model = LanguageModel(heads=1)
    optimizer = task.adam(lr=0.4 if faulty else task.rate)
    return task.fit(200, optimizer, lr_scheduler.LinearLR(optimizer, 0.01, total_iters=100))


@fault("15", "weights_collapsing", on=[mlp, lstm])
def decay_overwhelms_learning(task, faulty):
    return task.fit(250, task.adam(weight_decay=0.5) if faulty else AdamW(task.model.parameters(), task.rate))


def fit_epochs(task, epochs, optimizer, scheduler, *, each_batch):
    losses = []
    for _ in range(epochs):
        losses += task.fit(task.epoch(), optimizer, scheduler if each_batch else None)
        if not each_batch:
            scheduler.step()
    return losses


@fault("16", "schedule_mismatch", step=3, on=[mlp])
def epoch_decay_stepped_each_batch(task, faulty):
    optimizer = task.adam()
    return fit_epochs(task, 6, optimizer, lr_scheduler.StepLR(optimizer, 3, 0.1), each_batch=faulty)


@fault("16", "schedule_mismatch", step=1, on=[cnn])
def one_cycle_stepped_each_epoch(task, faulty):
    optimizer = task.adam()
    scheduler = lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs=5, steps_per_epoch=30)
    return fit_epochs(task, 5, optimizer, scheduler, each_batch=not faulty)


@fault("16", "schedule_mismatch", step=6, on=[regression])
def cosine_stepped_past_its_end(task, faulty):
    optimizer = task.adam()
    return fit_epochs(task, 6, optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 6), each_batch=faulty)


@fault("16", "schedule_mismatch", step=1, on=[mlp])
def warm_up_never_stepped(task, faulty):
    optimizer = task.adam()
    scheduler = lr_scheduler.LinearLR(optimizer, 0.01, total_iters=30)
    return task.fit(250, optimizer, None if faulty else scheduler)


def fit_and_validate(task, rounds, steps):
    optimizer, losses = task.adam(), []
    for _ in range(rounds):
        losses += task.fit(steps, optimizer)
        task.validate()
    return losses


@fault("17", "overfit", "overtraining", step=20, on=[mlp])
def memorising_a_few_random_labels(task, faulty):
    task.training, task.held_out = split(datasets.points(20_512), 20_000)
    if faulty:
        task.training = task.training[0][:128], torch.randint(10, (128,))
    return fit_and_validate(task, 15, 20)


@fault("17", "overfit", "overtraining", step=60, on=[transformer])
def memorising_a_small_corpus(task, faulty):
    if faulty:
        task.training = tuple(part[:32] for part in task.training)
    return fit_and_validate(task, 12, 20)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def restarted(task):
    """Give the task an untrained model, as a new process would have."""
    task.model = copy.deepcopy(task.model)
    for layer in task.model.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()


@fault("28a", "state_not_restored", step=60, on=[mlp, cnn])
def checkpoint_keys_with_a_prefix(task, faulty):
    optimizer = task.adam()
    losses = task.fit(60, optimizer)
    saved = through_a_file({"model": task.model.state_dict(prefix="module."), "optimizer": optimizer.state_dict()})
    restarted(task)
    weights = {key if faulty else key.removeprefix("module."): value for key, value in saved["model"].items()}
    task.model.load_state_dict(weights, strict=False)
    optimizer = task.adam()
    optimizer.load_state_dict(saved["optimizer"])
    return losses + task.fit(40, optimizer)


def interrupted_and_resumed(task, restored):
    def build():
        optimizer = task.adam(lr=1e-2)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 0.98**step)
        return {"model": task.model, "optimizer": optimizer, "scheduler": scheduler}

    parts = build()
    losses = task.fit(120, parts["optimizer"], parts["scheduler"])
    saved = through_a_file({name: part.state_dict() for name, part in parts.items()})
    restarted(task)
    parts = build()
    for name in restored:
        parts[name].load_state_dict(saved[name])
    return losses + task.fit(40, parts["optimizer"], parts["scheduler"])


@fault("28b", "state_not_restored", step=120, on=[mlp])
def resumed_with_only_the_weights(task, faulty):
    return interrupted_and_resumed(task, ["model"] if faulty else ["model", "optimizer", "scheduler"])


@fault("28b", "state_not_restored", step=121, on=[regression])
def resumed_without_the_scheduler(task, faulty):
    return interrupted_and_resumed(task, ["model", "optimizer"] if faulty else ["model", "optimizer", "scheduler"])
