"""Under `torch.compile` the compiler does the same work with us as without."""

import functools
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.recording import record
from support.training import batches, fingerprint, mlp, seed
from torch import nn
from torch._dynamo.utils import counters, guard_failures


class Whole(nn.Module):
    def __init__(self, body=mlp):
        super().__init__()
        self.body, self.head = body(), nn.Linear(10, 10)

    def forward(self, inputs):
        return self.head(self.body(inputs))


class Breaking(Whole):
    def forward(self, inputs):
        hidden = self.body(inputs)
        torch._dynamo.graph_break()
        return self.head(hidden)


def train(form, build, backend="aot_eager", **options):
    torch._dynamo.reset()
    counters.clear()
    graphs = []

    def compiled(target=None):
        def counting(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        return torch.compile(target, backend=counting, **options) if target else {"backend": counting, **options}

    seed()
    inner = build()
    optimizer = torch.optim.Adam(inner.parameters())
    model = compiled(inner) if form == "wrapper" else inner
    if form == "in place":
        model.compile(**compiled())
    if form == "one layer":
        next(model.children()).compile(**compiled())

    def loss_of(inputs, labels):
        return F.cross_entropy(model(inputs), labels)

    loss_of = compiled(loss_of) if form == "loss function" else loss_of
    update = compiled(lambda: optimizer.step()) if form == "optimizer" else optimizer.step

    def step(inputs, labels):
        optimizer.zero_grad()
        loss = loss_of(inputs, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(inner.parameters(), 1.0)
        update()
        return loss

    step = compiled(step) if form == "whole step" else step
    losses = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for number, (inputs, labels) in enumerate(batches(14)):
            losses.append(step(inputs, labels).item())
            if number % 5 == 4:
                with torch.no_grad():
                    loss_of(inputs[:7], labels[:7])
    work = {
        "graphs": graphs,
        "breaks": sum(counters["graph_break"].values()),
        "recompiles": sum(map(len, guard_failures.values())),
        "warnings": {str(warning.message)[:60] for warning in caught if warning.category is UserWarning},
    }
    return work, losses, fingerprint(inner)


def assert_same_and_recorded(*arguments, **options):
    plain = train(*arguments, **options)
    watched = record(lambda: train(*arguments, **options), stats_every=6)
    if sys.version_info >= (3, 13) and arguments[0] in ("optimizer", "whole step"):
        # There, Dynamo counts one break fewer around `step`. The graphs are the same.
        assert plain[0].pop("breaks") - watched.result[0].pop("breaks") in (0, 1)
    assert watched.result[0] == plain[0] and plain[0]["graphs"]
    assert watched.result[1:] == plain[1:]
    assert watched.steps()["loss"].tolist() == plain[1]
    assert watched.alarms == []
    return watched


@pytest.mark.parametrize("build", [Whole, Breaking], ids=["one graph", "with a break"])
@pytest.mark.parametrize("form", ["wrapper", "in place", "loss function", "whole step", "optimizer", "one layer"])
def test_graphs_breaks_and_recompiles_equal_the_plain_runs(form, build):
    build = functools.partial(Whole, build) if form == "one layer" else build
    watched = assert_same_and_recorded(form, build)
    names = {name for name, _ in build().named_parameters()}
    for kind in ("weight", "gradient", "update"):
        assert set(watched.stats(kind, 6).index) == names
    if form in ("wrapper", "in place"):
        assert len(watched.steps("eval")) == 2 and watched.result[0]["recompiles"]
    if form != "optimizer":
        assert [topic for topic in watched.unobserved if topic.startswith("activations")]


@pytest.mark.parametrize("form", ["wrapper", "in place", "loss function"])
def test_a_full_graph_still_compiles(form):
    assert_same_and_recorded(form, Whole, fullgraph=True)
