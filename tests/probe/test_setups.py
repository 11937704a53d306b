"""The ordinary ways to build and train a model."""

import dataclasses
import gc
import threading
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.recording import record
from support.training import batches, data, fingerprint, fit, gradient_norm, mlp, seed
from torch import nn
from torch.optim import swa_utils
from torch.utils import checkpoint

from stepscope.probe import session


def same_as_plain(train, **settings):
    watched = record(train, **{"stats_every": 1, **settings})
    assert watched.result == train()
    assert watched.alarms == []
    return watched


def fitted(build, steps=3, **options):
    def train():
        seed()
        model = build()
        return fit(model, steps, **options), fingerprint(model)

    return train


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bfloat16(weights):
    def train():
        seed()
        model = mlp().to(weights)
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        return fit(model, 3), fingerprint(model)

    watched = same_as_plain(train)
    assert watched.steps()["loss"].tolist() == watched.result[0]
    assert set(watched.stats("activation")["dtype"]) == {"bfloat16"}
    assert set(watched.stats("gradient")["dtype"]) == {str(weights)[6:]}


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_whose_every_step_is_skipped_is_diagnosed(fused):
    def train():
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        for inputs, labels in batches(30):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                scaler.scale(F.cross_entropy(model(inputs * 1e6), labels)).backward()
            scaler.step(optimizer)
            scaler.update()

    watched = record(train)
    assert watched.steps()["skipped"].tolist() == [True] * 30
    assert len(watched.alarms) == 1


@pytest.mark.parametrize("how", [{"fused": True}, {"foreach": True}])
def test_updates_are_measured_from_the_values(how):
    def train():
        model = mlp()
        fit(model, 1, torch.optim.Adam(model.parameters(), 0.01, **how))

    assert record(train).stats("update")["max"].tolist() == pytest.approx([0.01] * 6, rel=1e-3)


class Checkpointed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.first, self.head, self.options = nn.Linear(20, 20), nn.Linear(20, 10), options
        self.block = nn.Sequential(nn.Linear(20, 20), nn.Dropout(0.2), nn.BatchNorm1d(20))

    def forward(self, inputs):
        return self.head(checkpoint.checkpoint(lambda x: F.relu(self.block(x)), self.first(inputs), **self.options))


SELECTIVE = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


@pytest.mark.parametrize(
    "options", [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SELECTIVE}]
)
def test_checkpointing_gives_one_record_per_layer_and_step(options):
    watched = same_as_plain(fitted(lambda: Checkpointed(**options)))
    assert watched.run.steps()["mode"].tolist() == ["train"] * 3
    assert watched.stats("activation", 2).index.tolist() == ["first", "block.0", "block.2", "block.2.<relu>", "head"]
    assert len(watched.stats("gradient", 2)) == 8


@pytest.mark.parametrize("by_new_group", [False, True])
def test_a_frozen_layer_shows_its_gradients_once_it_is_unfrozen(by_new_group):
    def train():
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam((model[2:] if by_new_group else model).parameters())
        fit(model, 2, optimizer)
        model[0].requires_grad_(True)
        if by_new_group:
            optimizer.add_param_group({"params": model[0].parameters()})
        fit(model, 2, optimizer)

    watched = record(train)
    assert watched.stats("gradient").loc["0.weight", "step"].tolist() == [2, 3]
    assert watched.run.findings == []


def test_a_tied_weight_counts_once_and_a_shared_layer_keeps_each_call():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.twin, self.head = nn.Linear(20, 20), nn.Linear(20, 20), nn.Linear(20, 10)
            self.twin.weight = self.shared.weight

        def forward(self, inputs):
            return self.head(self.twin(self.shared(self.shared(inputs) * 2)))

    def train():
        fit(model := Tied(), 1)
        return gradient_norm(model)

    watched = record(train)
    assert watched.steps()["grad_norm"][0] == pytest.approx(watched.result)
    assert "twin.weight" not in watched.stats("gradient").index
    calls = watched.stats("activation").loc["shared"]
    assert calls["call"].tolist() == [0, 1] and calls["norm"].nunique() == 2


def test_meta_and_replaced_parameters_are_followed():
    def train():
        with torch.device("meta"):
            model = mlp()
            model(torch.ones(2, 20))
        for value in (0.25, 0.5):
            state = {name: torch.full(tensor.shape, value) for name, tensor in model.state_dict().items()}
            model.load_state_dict(state, assign=True)
            fit(model, 1)

    assert record(train).stats("weight").loc["2.weight", "mean"].tolist() == [0.25, 0.5]


def test_sparse_gradients():
    def train():
        seed()
        model = nn.Embedding(100_000, 10, sparse=True)
        feed = [(torch.tensor([3, 3, 70_000]), torch.tensor([1, 2, 3]))] * 12
        fit(model, feed=feed, optimizer=torch.optim.SparseAdam(model.parameters()))
        return model.weight.grad.coalesce().values().norm().item()

    watched = same_as_plain(train, stats_every=11, save=["gradients"], save_every=11)
    assert watched.stats("gradient", 11).loc["weight", ["elements", "norm"]].tolist() == pytest.approx(
        [20, watched.result]
    )
    assert watched.run.tensor("weight", 11, kind="gradient").any(axis=1).nonzero()[0].tolist() == [3, 70_000]
    assert sum(path.stat().st_size for path in watched.run.path.glob("tensors/*/*")) < 5000


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    note: str = ""


@pytest.mark.parametrize(
    ("wrap", "unwrap", "name"),
    [
        (lambda x: {"rest": None, "logits": x}, lambda out: out["logits"], "output[logits]"),
        (lambda x: (None, [x]), lambda out: out[1][0], "output[1][0]"),
        (Scores, lambda out: out.logits, "output[logits]"),
        (lambda x: nn.utils.rnn.pack_sequence([x]), lambda out: out.data, "output[data]"),
        (lambda x: torch.distributions.Categorical(logits=x), lambda out: out.logits, None),
    ],
)
def test_outputs_that_are_not_one_tensor(wrap, unwrap, name):
    class Wrapping(nn.Linear):
        def forward(self, inputs):
            return wrap(super().forward(inputs))

    train = fitted(lambda: Wrapping(20, 10), 20, loss_of=lambda out, labels: F.cross_entropy(unwrap(out), labels))
    watched = same_as_plain(train, stats_every=10)
    assert watched.run.steps()["loss"].tolist() == watched.result[0]
    assert watched.stats("activation", 10).index.tolist()[:1] == [name] * bool(name)


def test_layers_that_are_never_called_as_modules_still_have_gradients():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.head = nn.MultiheadAttention(20, 2), nn.Linear(20, 10)

        def forward(self, inputs):
            return self.head.forward(self.attention(inputs, inputs, inputs)[0])

    def train():
        model = Attending()
        optimizer = torch.optim.Adam(model.parameters())
        for inputs, labels in batches(30):
            optimizer.zero_grad()
            F.cross_entropy(model.forward(inputs), labels).backward()
            optimizer.step()

    watched = record(train)
    assert {"attention.out_proj.weight", "head.weight"} <= set(watched.stats("gradient", 1).index)
    assert len(watched.run.steps()) == 30 and watched.run.findings == []


def test_an_average_of_the_weights_is_a_model_of_its_own():
    def train():
        (inputs, labels), model = data(64), mlp()
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            fit(model, 2, optimizer)
            average.update_parameters(model)
            with torch.no_grad():
                loss = F.cross_entropy(average(inputs), labels)
        return loss.item()

    watched = same_as_plain(train)
    assert watched.run.steps().groupby("mode")["model"].agg(set).tolist() == [{"AveragedModel"}, {"Sequential"}]
    assert watched.steps("eval")["loss"].iloc[-1] == watched.result
    assert set(watched.run.stats()["model"]) == {"Sequential"}


def test_data_parallel_adds_no_prefix():
    assert same_as_plain(fitted(lambda: nn.DataParallel(mlp()))).stats("weight", 1).index.min() == "0.bias"


def test_replicas_on_threads_lose_no_record():
    class OnThreads(nn.DataParallel):
        """What DataParallel does on several GPUs."""

        def forward(self, inputs):
            replicas = []
            for _ in range(4):
                replicas.append(replica := self.module._replicate_for_data_parallel())
                for name, layer in self.module.named_children():
                    setattr(replica, name, twin := layer._replicate_for_data_parallel())
                    vars(twin).update(layer.named_parameters())
            outputs = {}
            threads = [
                threading.Thread(target=lambda n=n, part=part: outputs.update({n: replicas[n](part)}))
                for n, part in enumerate(inputs.chunk(4))
            ]
            for method in ("start", "join"):
                for thread in threads:
                    getattr(thread, method)()
            return torch.cat([outputs[n] for n in range(4)])

    watched = record(lambda: fit(OnThreads(mlp()), 3))
    assert watched.run.steps()["loss"].tolist() == watched.result
    for layer in "01234":
        assert sorted(watched.stats("activation", 2).loc[layer, "call"]) == [0, 1, 2, 3]


def test_a_scheduler_that_was_built_before_attaching_does_not_warn():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train():
        session.current.adopt((model, optimizer))
        with warnings.catch_warnings(action="error"):
            for _ in range(3):
                fit(model, 1, optimizer)
                scheduler.step()

    assert record(train).steps()["lr"].tolist() == [0.1, 0.05, 0.025]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "export",
    [
        lambda model, inputs: torch.jit.script(model).inlined_graph,
        lambda model, inputs: torch.jit.trace(model, inputs).inlined_graph,
        lambda model, inputs: torch.fx.symbolic_trace(model).graph,
        lambda model, inputs: torch.export.export(model, (inputs,)).graph,
        lambda model, inputs: torch.onnx.utils._model_to_graph(model, (inputs,))[0],
    ],
    ids=["script", "trace", "fx", "export", "onnx"],
)
def test_an_exported_model_holds_no_trace_of_us(export):
    def train():
        seed()
        model = mlp()
        fit(model, 2)
        model(torch.ones(2, 20))
        graph = export(model, torch.ones(2, 20))
        nodes = graph.nodes() if callable(graph.nodes) else graph.nodes
        return [node.kind() if hasattr(node, "kind") else str(node.target) for node in nodes], fit(model, 2)

    watched = same_as_plain(train)
    assert watched.steps()["model"].tolist() == ["Sequential"] * 4
    assert watched.stats("activation", 3).index.tolist() == list("01234")


def test_a_wrapper_that_is_gone_gives_the_model_its_names_back():
    def train():
        fit(model := mlp(), 1)
        with torch.no_grad():
            type("Exported", (nn.Sequential,), {})(model)(torch.ones(1, 20))
        fit(model, 1)

    assert set(record(train).run.stats()["model"]) == {"Sequential"}


def test_a_scripted_model_is_followed_and_its_layers_declared_unseen():
    watched = record(lambda: fit(torch.jit.script(mlp()), 3))
    assert watched.steps()["loss"].tolist() == watched.result
    assert "0.weight" in watched.stats("gradient").index
    assert "activations inside Sequential" in watched.worker.unobserved


def test_a_tensor_that_we_have_read_can_still_be_resized():
    def train():
        fit(model := mlp(), 2)
        for tensor in (model[0].weight, model[0].bias.grad):
            tensor.untyped_storage().resize_(0)
        return model[0].weight.untyped_storage().nbytes()

    assert record(train, save=["."], save_every=1).result == 0


def test_a_set_up_that_we_cannot_see_into_is_declared():
    engine = type("DeepSpeedEngine", (nn.Sequential,), {"__module__": "deepspeed.runtime.engine"})
    assert "gradients and updates under DeepSpeed" in record(lambda: fit(engine(mlp()), 2)).worker.unobserved


def test_neither_a_long_run_nor_a_sweep_makes_the_probe_grow():
    def population():
        session.current.recorder.writer.flush()
        gc.collect()
        return len(gc.get_objects()), threading.active_count()

    def train():
        sizes = []
        for _ in range(3):
            session.current.adopt(())
            for _ in range(25):
                fit(mlp(), 2)
            fit(mlp(), 500)
            sizes.append(population())
        return sizes

    _, second, third = record(train).result
    assert third[0] - second[0] < 100 and third[1] == second[1]
