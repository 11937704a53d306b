"""Slips in the training loop itself."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from zoo import case
from zoo.parts.tasks import (
    binary,
    cnn,
    descend,
    lstm,
    mlp,
    regression,
    regularised_mlp,
    regularised_transformer,
    transformer,
)

fault = functools.partial(case.fault, loop=True)

STEPS = 40


def fit_clearing_when(task, clears):
    optimizer, losses = task.adam(), []
    for step, (inputs, targets) in enumerate(task.batches(STEPS)):
        if clears(step):
            optimizer.zero_grad()
        loss = task.loss(task.model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@fault("18", "gradients_not_cleared", step=1, on=[transformer])
def never_cleared(task, faulty):
    return fit_clearing_when(task, lambda step: not faulty)


@fault("18", "gradients_not_cleared", step=23, on=[lstm])
def cleared_only_during_warm_up(task, faulty):
    return fit_clearing_when(task, lambda step: step < 23 or not faulty)


@fault("18", "gradients_not_cleared", step=6, on=[mlp])
def not_cleared_in_one_branch(task, faulty):
    return fit_clearing_when(task, lambda step: step % 7 != 6 or not faulty)


def fit_with_two_optimizers(task, *, clears_head=True, steps_head=True):
    body, head = task.adam(task.model.body.parameters()), task.adam(task.model.head.parameters())
    losses = []
    for inputs, targets in task.batches(STEPS):
        body.zero_grad()
        if clears_head:
            head.zero_grad()
        loss = task.loss(task.model(inputs), targets)
        loss.backward()
        body.step()
        if steps_head:
            head.step()
        losses.append(loss.item())
    return losses


@fault("18", "gradients_not_cleared", step=1, on=[cnn])
def second_optimizer_not_cleared(task, faulty):
    return fit_with_two_optimizers(task, clears_head=not faulty)


@fault("19a", "gradients_discarded", on=[mlp])
def cleared_between_backward_and_step(task, faulty):
    optimizer, losses = task.adam(), []
    for inputs, targets in task.batches(STEPS):
        loss = task.loss(task.model(inputs), targets)
        loss.backward()
        if faulty:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@fault("19a", "gradients_discarded", step=17, on=[cnn])
def zeroed_before_the_step_after_warm_up(task, faulty):
    optimizer, losses = task.adam(), []
    for step, (inputs, targets) in enumerate(task.batches(STEPS)):
        task.model.zero_grad(set_to_none=False)
        loss = task.loss(task.model(inputs), targets)
        loss.backward()
        if faulty and step >= 17:
            task.model.zero_grad(set_to_none=False)
        optimizer.step()
        losses.append(loss.item())
    return losses


@fault("19b", "gradients_discarded", on=[transformer, regression])
def cleared_on_each_micro_batch(task, faulty):
    optimizer, losses = task.adam(), []
    for index, (inputs, targets) in enumerate(task.batches(90)):
        if faulty or index % 3 == 0:
            optimizer.zero_grad()
        loss = task.loss(task.model(inputs), targets)
        (loss / 3).backward()
        if index % 3 == 2:
            optimizer.step()
        losses.append(loss.item())
    return losses


@fault("19c", "gradients_discarded", on=[mlp])
def never_stepped(task, faulty):
    optimizer, losses = task.adam(), []
    for inputs, targets in task.batches(60):
        optimizer.zero_grad()
        loss = task.loss(task.model(inputs), targets)
        loss.backward()
        if not faulty:
            optimizer.step()
        losses.append(loss.item())
    return losses


@fault("19c", "gradients_discarded", on=[lstm])
def second_optimizer_never_stepped(task, faulty):
    return fit_with_two_optimizers(task, steps_head=not faulty)


@fault("20a", "wrong_loss_input", on=[cnn, transformer])
def softmax_before_cross_entropy(task, faulty):
    if faulty:
        task.model = nn.Sequential(task.model, nn.Softmax(-1))
    return task.fit(STEPS)


@fault("20a", "wrong_loss_input", on=[binary])
def sigmoid_before_a_loss_that_takes_logits(task, faulty):
    criterion = nn.BCEWithLogitsLoss()
    task.loss = lambda logits, labels: criterion(logits.sigmoid() if faulty else logits, labels)
    return task.fit(STEPS)


@fault("20b", "wrong_loss_input", on=[mlp])
def logits_into_nll(task, faulty):
    task.loss = lambda logits, labels: F.nll_loss(logits if faulty else logits.log_softmax(1), labels)
    return task.fit(STEPS)


@fault("20b", "wrong_loss_input", on=[lstm])
def probabilities_into_nll(task, faulty):
    task.model = nn.Sequential(task.model, nn.Softmax(1) if faulty else nn.LogSoftmax(1))
    task.loss = nn.NLLLoss()
    return task.fit(STEPS)


@fault("21", "loss_broadcast", on=[regression])
def column_against_row(task, faulty):
    return task.fit((inputs, targets.flatten() if faulty else targets) for inputs, targets in task.batches(STEPS))


@fault("21", "loss_broadcast", on=[regression])
def column_against_row_by_hand(task, faulty):
    task.loss = lambda outputs, targets: ((outputs if faulty else outputs.squeeze(1)) - targets).pow(2).mean()
    return task.fit((inputs, targets.flatten()) for inputs, targets in task.batches(STEPS))


@fault("21", "loss_broadcast", step=19, on=[regression])
def column_against_row_in_a_later_loss(task, faulty):
    optimizer = task.adam()
    losses = task.fit(19, optimizer)
    task.loss = lambda outputs, targets: F.smooth_l1_loss(outputs.squeeze(1) if faulty else outputs, targets)
    return losses + task.fit(21, optimizer)


@fault("22a", "wrong_mode", step=20, on=[cnn, regularised_transformer])
def left_in_eval_mode_after_validation(task, faulty):
    optimizer, losses = task.adam(), []
    for _ in range(3):
        if not faulty:
            task.model.train()
        losses += task.fit(20, optimizer)
        task.model.eval()
        task.held_out_loss()
    return losses


@fault("22a", "wrong_mode", on=[regularised_mlp])
def in_eval_mode_from_the_start(task, faulty):
    task.model.train(not faulty)
    return task.fit(STEPS)


@fault("22b", "wrong_mode", step=20, on=[cnn, regularised_transformer])
def validated_in_train_mode(task, faulty):
    optimizer, losses = task.adam(), []
    for _ in range(3):
        task.model.train()
        losses += task.fit(20, optimizer)
        if not faulty:
            task.model.eval()
        task.held_out_loss()
    return losses


@fault("23", "parameters_not_optimized", on=[cnn])
def head_replaced_after_the_optimizer(task, faulty):
    early = task.adam() if faulty else None
    task.model.head = nn.Linear(256, 10)
    return task.fit(STEPS, early or task.adam())


class Stack(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.first = nn.Linear(20, 64)
        self.hidden = container([nn.Linear(64, 64), nn.Linear(64, 64)])
        self.head = nn.Linear(64, 10)

    def forward(self, inputs):
        features = self.first(inputs).relu()
        for layer in self.hidden:
            features = layer(features).relu()
        return self.head(features)


@fault("23", "parameters_not_optimized", on=[mlp])
def layers_in_a_plain_list(task, faulty):
    task.model = Stack(list if faulty else nn.ModuleList)
    return task.fit(STEPS)


@fault("23", "parameters_not_optimized", step=18, on=[lstm])
def unfrozen_but_not_added(task, faulty):
    task.model.body.requires_grad_(False)
    optimizer = task.adam(task.model.head.parameters())
    losses = task.fit(18, optimizer)
    task.model.body.requires_grad_(True)
    if not faulty:
        optimizer.add_param_group({"params": task.model.body.parameters()})
    return losses + task.fit(STEPS, optimizer)


@fault("24a", "no_gradient", on=[transformer])
def loss_rebuilt_from_a_number(task, faulty):
    loss = task.loss
    if faulty:
        task.loss = lambda outputs, targets: torch.tensor(loss(outputs, targets).item(), requires_grad=True)
    return task.fit(STEPS)


@fault("24a", "no_gradient", on=[regression])
def predictions_made_a_new_leaf(task, faulty):
    if faulty:
        task.loss = lambda outputs, targets: F.mse_loss(outputs.detach().requires_grad_(), targets)
    return task.fit(STEPS)


def fit_with_a_ceiling(task, ceiling):
    optimizer, losses = task.adam(), []
    for step, (inputs, targets) in enumerate(task.batches(STEPS)):
        losses.append(descend(optimizer, task.loss(task.model(inputs), targets).clamp(max=ceiling(step))))
    return losses


@fault("24b", "no_gradient", on=[cnn])
def loss_clamped(task, faulty):
    return fit_with_a_ceiling(task, lambda step: 1 if faulty else 100)


@fault("24b", "no_gradient", step=13, on=[transformer])
def loss_clamped_after_warm_up(task, faulty):
    return fit_with_a_ceiling(task, lambda step: 1 if faulty and step >= 13 else 100)


class Joined(nn.Module):
    """A network whose body is called through `call`."""

    def __init__(self, network, call):
        super().__init__()
        self.body, self.head, self.call = network.body, network.head, call

    def forward(self, inputs):
        return self.head(self.call(self.body, inputs))


@fault("25", "no_gradient", on=[mlp])
def body_detached(task, faulty):
    task.model = Joined(task.model, lambda body, inputs: body(inputs).detach() if faulty else body(inputs))
    return task.fit(STEPS)


@fault("25", "no_gradient", on=[regression])
def reentrant_checkpoint_on_a_plain_input(task, faulty):
    task.model = Joined(task.model, functools.partial(checkpoint, use_reentrant=faulty))
    return task.fit(STEPS)


@fault("25", "no_gradient", step=21, on=[lstm])
def body_detached_once_features_are_logged(task, faulty):
    def call_and_log(body, inputs):
        features = body(inputs)
        logged.append(features.detach())
        return logged[-1] if faulty else features

    task.model = Joined(task.model, lambda body, inputs: body(inputs))
    optimizer, logged = task.adam(), []
    losses = task.fit(21, optimizer)
    task.model.call = call_and_log
    return losses + task.fit(29, optimizer)


def fit_scaled_and_clipped(task, optimizer, *, unscales, clips_from=0):
    scaler, losses = torch.amp.GradScaler("cpu", init_scale=2.0**12), []
    for step, (inputs, targets) in enumerate(task.batches(STEPS)):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = task.loss(task.model(inputs), targets)
        scaler.scale(loss).backward()
        if step >= clips_from:
            if unscales:
                scaler.unscale_(optimizer)
            clip_grad_norm_(task.model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


@fault("26", "clipping_misplaced", on=[mlp])
def clipped_before_unscaling(task, faulty):
    return fit_scaled_and_clipped(task, torch.optim.SGD(task.model.parameters(), 0.1, 0.9), unscales=not faulty)


@fault("26", "clipping_misplaced", step=16, on=[transformer])
def clipped_before_unscaling_after_warm_up(task, faulty):
    return fit_scaled_and_clipped(task, task.adam(), unscales=not faulty, clips_from=16)


def fit_clipping(task, when, parameters):
    optimizer, losses = task.adam(), []
    for inputs, targets in task.batches(STEPS):
        optimizer.zero_grad()
        loss = task.loss(task.model(inputs), targets)
        if when == "before backward":
            clip_grad_norm_(parameters(), 0.25)
        loss.backward()
        if when == "before the step":
            clip_grad_norm_(parameters(), 0.25)
        optimizer.step()
        if when == "after the step":
            clip_grad_norm_(parameters(), 0.25)
        losses.append(loss.item())
    return losses


@fault("27", "clipping_misplaced", on=[lstm])
def clipped_after_the_step(task, faulty):
    return fit_clipping(task, "after the step" if faulty else "before the step", task.model.parameters)


@fault("27", "clipping_misplaced", on=[transformer])
def clipped_before_backward(task, faulty):
    return fit_clipping(task, "before backward" if faulty else "before the step", task.model.parameters)


@fault("27", "clipping_misplaced", step=1, on=[cnn])
def clipped_through_a_spent_generator(task, faulty):
    parameters = task.model.parameters() if faulty else list(task.model.parameters())
    return fit_clipping(task, "before the step", lambda: parameters)
