"""What counts as a step, and which loss belongs to it."""

import inspect
import threading

import pytest
import torch
import torch.nn.functional as F
from support.recording import record
from support.training import batches, data, fit, gradient_norm, mlp, seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepscope


def test_an_ordinary_loop():
    def train():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        seen = []
        for inputs, labels in batches(5):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            line = loss.backward() or inspect.currentframe().f_lineno
            seen.append((loss.item(), scheduler.get_last_lr()[0], gradient_norm(model)))
            optimizer.step()
            scheduler.step()
            stepscope.log({"val/x": loss}, twice=2 * loss.item())
        return seen, line

    watched = record(train)
    (losses, rates, norms), line = zip(*watched.result[0], strict=True), watched.result[1]
    steps = watched.steps()
    assert steps["step"].tolist() == [0, 1, 2, 3, 4]
    assert steps["loss"].tolist() == list(losses)
    assert steps["lr"].tolist() == list(rates)
    assert steps["grad_norm"].tolist() == pytest.approx(norms, rel=1e-5)
    assert steps["source"][0].endswith(f"test_steps.py:{line}")
    for name in ("loss@*", "val/x"):
        assert watched.run.scalars(name)[["step", "value"]].values.tolist() == [[n, v] for n, v in enumerate(losses)]
    assert set(watched.run.stats()["kind"]) == {
        "input",
        "activation",
        "prediction",
        "label",
        "gradient",
        "weight",
        "update",
    }


@pytest.mark.parametrize("divided", [True, False])
def test_accumulation_makes_one_step_with_the_mean_loss(divided):
    def train():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        losses, norms = [], []
        for number, (inputs, labels) in enumerate(batches(12), 1):
            loss = F.cross_entropy(model(inputs), labels)
            (loss / 4 if divided else loss).backward()
            losses.append(loss.item())
            if number % 4 == 0:
                norms.append(gradient_norm(model))
                optimizer.step()
                optimizer.zero_grad()
        return torch.tensor(losses).view(3, 4).mean(1).tolist(), norms

    watched = record(train)
    steps = watched.steps()
    assert steps["batches"].tolist() == [4, 4, 4]
    assert steps["loss"].tolist() == pytest.approx(watched.result[0])
    assert steps["grad_norm"].tolist() == pytest.approx(watched.result[1], rel=1e-5)
    assert len(watched.run.steps()) == 3 and watched.alarms == []
    assert watched.stats("activation", 1).index.is_unique and watched.stats("gradient", 0).index.is_unique


def clip_in_parts(parameters, limit):
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
    for part in (parameters[:2], parameters[2:]):
        nn.utils.clip_grads_with_norm_(part, limit, norm)


@pytest.mark.parametrize(
    "clip",
    [
        nn.utils.clip_grad_norm_,  # Taken before we attach.
        clip_in_parts,
        lambda parameters, limit: nn.utils.clip_grad_norm_(parameters, limit, norm_type="inf"),
        lambda parameters, limit: nn.utils.clip_grad_value_(parameters, limit),
    ],
    ids=["by norm", "in parts", "by another norm", "by value"],
)
def test_the_norm_is_from_before_clipping(clip):
    def train():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        norms = []
        for inputs, labels in batches(6):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            norms.append(gradient_norm(model))
            clip(list(model.parameters()), 1e-3)
            optimizer.step()
        return norms

    watched = record(train, stats_every=5)
    known = watched.steps()["grad_norm"].dropna()
    assert known.tolist() == pytest.approx([watched.result[step] for step in known.index], rel=1e-5)
    assert len(known) >= (6 if clip in (nn.utils.clip_grad_norm_, clip_in_parts) else 2)
    assert (watched.stats("gradient", 5)["norm"] ** 2).sum() ** 0.5 == pytest.approx(watched.result[5], rel=1e-5)


@pytest.mark.parametrize("with_module", [True, False])
def test_with_no_optimizer_each_backward_pass_is_a_step(with_module):
    def train():
        model = nn.Linear(20, 10)
        losses = []
        for inputs, labels in batches(6):
            model.zero_grad()
            loss = F.cross_entropy(model(inputs) if with_module else inputs @ model.weight.T + model.bias, labels)
            loss.backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
            losses.append(loss.item())
        return losses

    watched = record(train, stats_every=1)
    assert watched.steps()["loss"].tolist() == watched.result
    assert "each backward pass counts as a step" in watched.worker.unobserved["the optimizer and its learning rate"]
    assert watched.stats("update", 5)["norm"].tolist() == pytest.approx(
        (0.1 * watched.stats("gradient", 5)["norm"][watched.stats("update", 5).index]).tolist(), rel=1e-4
    )
    assert set(watched.stats("weight").index) == {"weight", "bias"}
    assert watched.outcomes["gradients_not_cleared"] == "clear"


def gan(steps=6, clear_discriminator=True):
    seed()
    generator, discriminator = nn.Sequential(nn.Linear(4, 20)), nn.Linear(20, 1)
    for_generator, for_discriminator = (torch.optim.Adam(m.parameters()) for m in (generator, discriminator))
    losses = []
    for real, _ in batches(steps):
        if clear_discriminator:
            discriminator.zero_grad()
        fake = generator(torch.randn(64, 4))
        both = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake.detach())).mean()
        both.backward()
        for_discriminator.step()
        generator.zero_grad()
        fooled = F.softplus(-discriminator(fake)).mean()
        fooled.backward()
        for_generator.step()
        losses.append((both.item(), fooled.item()))
    return losses


def test_a_gan_has_one_step_per_round_and_two_losses():
    watched = record(gan, stats_every=1)
    first, second = map(list, zip(*watched.result, strict=True))
    assert watched.steps()["loss"].tolist() == first
    assert [list(rows["value"]) for _, rows in watched.run.scalars().groupby("name", sort=False)] == [first, second]
    for kind in ("gradient", "update", "activation"):
        assert set(watched.stats(kind, 3)["model"]) == {"Sequential", "Linear"}
    assert len(watched.run.steps()) == 6 and watched.run.findings == []
    assert record(lambda: gan(clear_discriminator=False)).alarms == ["gradients_not_cleared"]


@pytest.mark.parametrize("inside_backward", [False, True])
def test_one_optimizer_per_parameter(inside_backward):
    def train():
        model = mlp()
        optimizers = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers if inside_backward else ():
            parameter.register_post_accumulate_grad_hook(update)
        norms = []
        for inputs, labels in batches(4):
            F.cross_entropy(model(inputs), labels).backward()
            if not inside_backward:
                norms.append(gradient_norm(model))
                for parameter in optimizers:
                    update(parameter)
        return norms

    watched = record(train)
    assert len(watched.run.steps()) == 4 and watched.run.findings == []
    assert watched.steps()["grad_norm"].dropna().tolist() == pytest.approx(watched.result, rel=1e-5)


def test_lbfgs_counts_one_step_however_often_it_calls_its_closure():
    def train():
        (inputs, labels), model = data(64), mlp()
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1)

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(3)]

    watched = record(train)
    assert watched.run.steps()["loss"].tolist() == watched.result
    assert watched.alarms == [] and len(watched.stats("update", 1)) == 6


def test_an_optimizer_that_wraps_another_counts_once():
    class Wrapper(torch.optim.SGD):
        def __init__(self, parameters):
            self.inner = torch.optim.Adam(parameters)
            super().__init__(parameters, 0.0)

        def step(self):
            self.inner.step()
            super().step()

    def train():
        model = mlp()
        return fit(model, 4, Wrapper(list(model.parameters())))

    watched = record(train)
    assert watched.steps()["loss"].tolist() == watched.result


@pytest.mark.parametrize("keep_them", [False, True])
def test_a_sweep_counts_every_step_and_names_every_model(keep_them):
    def train():
        losses, kept = [], []
        for _ in range(3):
            model = mlp()
            optimizer = torch.optim.Adam(model.parameters())
            losses += fit(model, 3, optimizer)
            kept += [optimizer] * keep_them
        return losses

    watched = record(train)
    assert watched.steps()["loss"].tolist() == watched.result
    assert watched.steps()["model"].tolist() == [f"Sequential{n}" for n in ("", "#2", "#3") for _ in range(3)]
    assert watched.run.findings == []


def test_training_on_another_thread_is_followed():
    def train():
        losses = []
        thread = threading.Thread(target=lambda: losses.extend(fit(steps=4)))
        with torch.no_grad():
            mlp()(torch.ones(1, 20))
        thread.start()
        thread.join()
        return losses

    watched = record(train)
    assert watched.steps()["loss"].tolist() == watched.result


def by_hand(scores, labels):
    return -scores.log_softmax(1).gather(1, labels[:, None]).mean()


@pytest.mark.parametrize("with_loader", [False, True])
@pytest.mark.parametrize(
    "loss_of", [F.cross_entropy, nn.CrossEntropyLoss(), by_hand], ids=["function", "module", "by hand"]
)
@pytest.mark.parametrize(
    ("context", "to_eval"),
    [(torch.no_grad, True), (torch.inference_mode, True), (torch.no_grad, False), (torch.enable_grad, True)],
)
def test_evaluation_stays_out_of_training(context, to_eval, loss_of, with_loader):
    def train():
        (inputs, labels), model = data(192), mlp()
        optimizer = torch.optim.Adam(model.parameters())
        feed = DataLoader(TensorDataset(inputs, labels), 64)
        feed = feed if with_loader else list(feed)
        trained, evaluated = [], []
        for _ in range(2):
            trained += fit(model.train(), optimizer=optimizer, loss_of=loss_of, feed=feed)
            model.train(not to_eval)
            with context():
                for batch, targets in feed:
                    scores = model(batch)
                    (scores.argmax(1) == targets).float().mean().item()
                    evaluated.append(loss_of(scores, targets).item())
        return trained, evaluated

    watched = record(train)
    assert watched.steps()["loss"].tolist() == watched.result[0]
    assert watched.steps("eval")["loss"].tolist() == watched.result[1]
    assert watched.steps("eval")["train_step"].tolist() == [3, 3, 3, 6, 6, 6]
    assert watched.steps("eval")["source"].nunique() == 1
    assert len(watched.run.steps()) == 12


def test_a_summed_evaluation_loss_is_put_on_the_training_scale():
    def train():
        (inputs, labels), model = data(64), mlp()
        fit(model, 2)
        with torch.no_grad():
            return F.cross_entropy(model(inputs), labels, reduction="sum").item() / 64

    watched = record(train)
    assert watched.steps("eval")["loss"].tolist() == [pytest.approx(watched.result)]


def test_a_loss_that_the_model_returns():
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, inputs, labels):
            scores = self.body(inputs)
            return {"scores": scores, "spread": scores.std(), "loss": F.cross_entropy(scores.softmax(1), labels)}

    def train():
        (inputs, labels), model = data(64), WithLoss()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(inputs, labels)["loss"].backward()
        optimizer.step()
        with torch.no_grad():
            return model(inputs, labels)["loss"].item()

    watched = record(train)
    assert watched.steps("eval")["loss"].tolist() == [watched.result]
    assert watched.alarms == ["wrong_loss_input"]


def test_a_teacher_is_part_of_the_step_and_sampling_is_prediction():
    def train():
        student, teacher = mlp(), nn.Linear(20, 10).eval()
        optimizer = torch.optim.Adam(student.parameters())
        for inputs, _ in batches(4):
            with torch.no_grad():
                targets = teacher(inputs)
            optimizer.zero_grad()
            F.mse_loss(student(inputs), targets).backward()
            optimizer.step()
        with torch.no_grad():
            for inputs, _ in batches(3):
                student(inputs).softmax(1).multinomial(1)

    watched = record(train)
    assert watched.run.steps()["mode"].tolist() == ["train"] * 4 + ["predict"] * 3


def test_a_model_that_is_called_once_per_time_step():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.state, self.out = nn.Linear(24, 4), nn.Linear(4, 10)

        def forward(self, inputs, state):
            state = self.state(torch.cat([inputs, state], 1)).tanh()
            return self.out(state), state

    def train():
        cell = Cell()
        optimizer = torch.optim.Adam(cell.parameters())
        for inputs, labels in batches(3):
            state = torch.zeros(64, 4)
            for _ in range(20):
                scores, state = cell(inputs, state)
            optimizer.zero_grad()
            F.cross_entropy(scores, labels).backward()
            optimizer.step()

    watched = record(train)
    assert watched.run.steps()["mode"].tolist() == ["train"] * 3
    assert len(watched.stats("activation", 1)) <= 4


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_saliency_and_function_transforms_are_no_steps(with_optimizer):
    def train():
        (inputs, _), model = data(8), mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1) if with_optimizer else None
        losses = fit(model, 2, optimizer) if with_optimizer else []
        model.eval()
        for _ in range(3):
            model(inputs.clone().requires_grad_()).max().backward()
        torch.vmap(torch.func.grad(lambda row: model(row).sum()))(inputs)
        return losses + (fit(model.train(), 2, optimizer) if with_optimizer else [])

    watched = record(train)
    assert watched.steps()["loss"].tolist() == watched.result
    assert watched.alarms == []


def test_a_gradient_penalty_is_one_step():
    def train():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs, labels in batches(3):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs.requires_grad_()), labels)
            (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
            (loss + slope.square().sum()).backward()
            optimizer.step()

    assert record(train).run.steps()["mode"].tolist() == ["train"] * 3


def test_training_in_eval_mode_is_still_training():
    watched = record(lambda: fit(mlp().eval(), 4))
    assert watched.run.steps()["loss"].tolist() == watched.result
    assert watched.stats("activation")["step"].nunique() == 4


def scaled_training(fused=False, unscale=False, start=2.0**10, enabled=True, steps=8):
    seed()
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=start, enabled=enabled)
    losses, skips = [], []
    for inputs, labels in batches(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=enabled):
            loss = F.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
        skips.append(scaler.get_scale() < before)
    return losses, skips


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_is_undone(fused, unscale):
    exact = record(lambda: scaled_training(enabled=False), stats_every=1)
    watched = record(lambda: scaled_training(fused, unscale), stats_every=1)
    assert watched.steps()["loss"].tolist() == watched.result[0]
    assert watched.steps()["loss_scale"].tolist() == [1024] * 8
    assert watched.steps()["grad_norm"].tolist() == pytest.approx(exact.steps()["grad_norm"].tolist(), rel=0.02)
    assert watched.stats("gradient", 0)["max"].tolist() == pytest.approx(
        exact.stats("gradient", 0)["max"].tolist(), rel=0.02
    )


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_finds_its_level_skips_steps_and_raises_no_alarm(fused):
    watched = record(lambda: scaled_training(fused, start=2.0**24, steps=10))
    assert 2 < sum(watched.result[1]) < 10
    assert watched.steps()["skipped"].tolist() == watched.result[1]
    assert watched.run.findings == []


def test_log_never_raises(capsys):
    stepscope.log(no_run_is_active=1)
    watched = record(lambda: [stepscope.log(text="high", many=torch.ones(3), fine=1), stepscope.log(0.5)])
    assert watched.run.scalars()["name"].tolist() == ["fine"]
    assert capsys.readouterr().err.count("stepscope:") == 1
