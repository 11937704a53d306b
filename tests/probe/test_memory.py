"""The census of what holds memory, on real tensors."""

import collections
import contextlib
import dataclasses
import functools
import json
import runpy
import sys
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import commands
from support.accelerator import simulate_accelerator
from support.recording import attached, record
from support.training import batches, fingerprint, fit, mlp, seed
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import stepscope
from stepscope.probe import publisher
from stepscope.probe.torch.holdings import census, suspects, watch
from stepscope.probe.torch.holdings.exhaustion import describe, exhaustion
from stepscope.probe.torch.models import Models
from stepscope.store.reader import Store
from stepscope.views import profile_text

MB = 1_000_000

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA or ROCm")


def megabyte():
    return torch.empty(MB // 4)


def census_here():
    with mock.patch.object(census.objects, "users_modules", list):  # Other tests' modules have arrays too.
        return census.Census(Models(), [sys._getframe(1)], lambda oldest, newest: {}, 60)


def by_name(taken):
    return {holder["name"]: holder for holder in taken.holders}


def sizes(taken):
    return {name: round(holder["bytes"]["cpu"] / MB) for name, holder in by_name(taken).items()}


def events(run, kind):
    rows = Store(run.path).frame("events")
    return [(row.subject, json.loads(row.data)) for row in rows[rows["kind"] == kind].itertuples()]


@pytest.fixture
def eager(monkeypatch):
    """A reading at every step, and a census at every seventh, whatever this process's heap does."""
    monkeypatch.setattr(publisher, "MEMORY_SECONDS", 0)
    monkeypatch.setattr(publisher, "ROUTINE_STEPS", 0)
    monkeypatch.setattr(watch, "FREE_SECONDS", 600)
    monkeypatch.setattr(watch, "UNPROMPTED_SECONDS", 60)
    monkeypatch.setattr(suspects, "_LEAST_SAVED", 1e5)
    monkeypatch.setattr(watch.callsite, "frames", functools.partial(_own_frames, watch.callsite.frames))
    monkeypatch.setattr(census.objects, "users_modules", list)
    readings = iter(range(1, 10**6))
    monkeypatch.setattr(watch._Level, "has_risen", lambda self, share=None: next(readings) % 7 == 0)


def _own_frames(frames):
    """Those of pytest lead to all the other tests' data."""
    return (frame for frame in frames() if frame.f_code.co_filename == __file__ and frame.f_code.co_name != "<genexpr>")


def test_each_kind_of_memory_is_counted_exactly_and_once():
    model = nn.Sequential(nn.Linear(500, 500, bias=False), nn.BatchNorm1d(500, affine=False), nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, 500)).sum().backward()
    optimizer.step()
    state, inputs = model.state_dict(), torch.randn(1000, 500)
    halves, array = inputs.chunk(2), inputs.numpy()
    loss = model(inputs).sum()
    taken = census_here()
    kinds = taken.devices["cpu"]["kinds"]
    assert [kinds[kind] for kind in ("parameters", "gradients", "optimizer_state", "buffers")] == [
        MB,
        MB,
        2 * MB + 4,
        4008,
    ]
    assert kinds["tensors"] == 2 * MB + 4
    assert by_name(taken)["loss"]["saved"] == 4 * MB + 4000  # What goes into the norm and out of the ReLU.
    del state, halves, array, loss


def test_holders_go_by_the_names_that_the_script_gives_them():
    @dataclasses.dataclass(slots=True)
    class Memory:
        frames: object

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(2, 2)
            self.head.seen = [megabyte()]

    def hook_with(outputs):
        return lambda *_: outputs

    @functools.cache
    def table(number):
        return np.ones(MB // 8)

    net, history = Net(), {"val": [megabyte(), megabyte()], "train": [1.0]}
    callbacks = [Memory(collections.deque([megabyte()] * 5, maxlen=9))]
    net.head.register_forward_hook(hook_with([megabyte(), megabyte(), megabyte()]))
    table(1), table(2), table(3), table(4)
    taken = census_here()
    assert sizes(taken) == {
        "table.cache": 4,
        "outputs": 3,
        "history['val']": 2,
        "callbacks[0].frames": 1,
        "net.head.seen": 1,
    }
    assert by_name(taken)["callbacks[0].frames"]["capacity"] == 9
    del history, callbacks


@pytest.mark.parametrize(
    ("make", "megabytes"),
    [
        (lambda: [(torch.empty(2500), n) for n in range(2000)], 20),
        (lambda: {n: np.empty(1250) for n in range(2000)}, 20),
        (lambda: [row for _ in range(200) for row in torch.empty(10, 2500)], 20),
        (lambda: [torch.empty(10, 2500)[0] for _ in range(200)], 20),
        (lambda: [data[n : n + 100_000] for data in [megabyte()] for n in range(2000)], 1),
        (lambda: [megabyte()] * 2000, 1),
        (lambda: [nn.Sequential(nn.Sequential(nn.Linear(500, 500))) for _ in range(3)], 3),
    ],
    ids=["pairs", "a cache", "rows of batches", "slices that keep more", "windows", "one tensor", "copies of a model"],
)
def test_a_long_container_is_estimated_from_a_sample(make, megabytes):
    kept = make()
    assert by_name(census_here())["kept"]["bytes"]["cpu"] == pytest.approx(megabytes * MB, rel=0.1)
    del kept


def test_a_mapped_file_is_not_counted():
    mapped = np.memmap("data", np.uint8, "w+", shape=5 * MB)[1:]
    assert sizes(census_here()) == {}
    del mapped


@pytest.mark.parametrize("most_nodes", [10**6, 300])
def test_a_running_sum_is_measured_even_if_it_is_too_long_to_walk(most_nodes, monkeypatch):
    monkeypatch.setattr(census, "_NODES_PER_SECOND", most_nodes / 60)
    model, total = nn.Linear(50, 50), 0
    for _ in range(500):
        total += model(torch.ones(100, 50)).sum()
    holder = by_name(census_here())["total"]
    assert (holder["graphs"], holder["saved"]) == (pytest.approx(500, rel=0.05), pytest.approx(10 * MB, rel=0.05))
    assert holder["where"].endswith(f"test_memory.py:{sys._getframe().f_lineno - 3}")


def test_a_census_runs_none_of_the_scripts_code_and_keeps_nothing_alive():
    calls = []

    def spy(name):
        return lambda *args, **kwargs: calls.append(name) or 1 / 0

    spies = {name: spy(name) for name in ("__getattribute__", "__len__", "__iter__", "__repr__", "__eq__", "__bool__")}
    spies |= {name: spy(name) for name in ("__hash__", "__getitem__", "__sizeof__", "__reversed__", "values", "items")}
    spies |= {name: property(spy(name)) for name in ("__class__", "__dict__", "grad_fn", "grad", "nbytes", "base")}

    class Meta(type):
        __getattribute__, __eq__ = spies["__getattribute__"], spies["__eq__"]

        def __hash__(cls):
            return calls.append("hash of a class") or 0

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = __torch_function__ = classmethod(spy("dispatch"))

    class Functions(TorchFunctionMode):
        __torch_function__ = spy("function mode")

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = spy("dispatch mode")

    def subclass(base):
        return type("Spy", (base,), dict(spies))

    many = [megabyte()] * 100
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (10**9,))
    wrapper.inner = megabyte()
    proxy, listed, mapping = subclass(object)(), subclass(list)(many), subclass(dict)(enumerate(many))
    queue, array, odd = subclass(collections.deque)(many), np.ones(9).view(subclass(np.ndarray)), Meta("Odd", (), {})()
    others = [proxy, odd, subclass(str)("a"), torch.eye(3).to_sparse(), torch.empty(10**9, device="meta")]
    model = nn.LazyLinear(3)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], spy("unpack")):
        packed = torch.ones(9, requires_grad=True).exp()
    recomputed = checkpoint(lambda x: calls.append("recomputed") or x.exp(), packed, use_reentrant=False)
    passing = megabyte()
    gone = weakref.ref(passing)
    with attached() as session, warnings.catch_warnings():
        warnings.simplefilter("error")
        calls.clear()
        with Functions(), Operators():
            session._torch.tracker.context.memory.take(0, [sys._getframe()])
        assert (calls, session.faults.disabled) == ([], {})
        assert sizes(census_here())["wrapper"] == 1
    del passing, listed, mapping, queue, array, others, model, recomputed
    assert gone() is None


def test_a_census_stops_at_its_deadline():
    kept = [megabyte()]
    assert not census.Census(Models(), [sys._getframe()], lambda *_: {}, 0).complete
    del kept


SOURCES = {
    "kept = []\nfor n in range(3):\n    kept.append(new())\nlook()\nprint(len(kept))": (3, True),
    "def main():\n    kept = []\n    while not kept[2:]:\n        kept.append(new())\n    look()\nmain()": (4, False),
    "def main():\n    kept = []\n    for n in 'ab':\n        kept.append(new())\n    look()\nif 1:\n    main()": (
        4,
        True,
    ),
    "def epoch():\n    kept = []\n    kept.append(new())\n    look()\nfor n in 'a':\n    epoch()": (3, False),
    "for epoch in 'a':\n    kept = []\n    kept.append(new())\n    look()": (3, False),
    "kept = []\nfor n in range(3):\n    if n < 9:\n        kept.append(new())\nlook()": (4, False),
    "kept = []\nfor n in range(3):\n    kept.append(new())\n    del kept[:-9]\nlook()": (3, False),
    "kept = []\nfor n in range(3):\n    kept.append(new())\n    kept = kept[-9:]\nlook()": (3, False),
    "def hook():\n    kept = []\n    return lambda: kept.append(new())\nhooks = {7: hook()}\nhooks[7]()\nlook()": (
        3,
        True,
    ),
    "kept = {}\nfor n in range(3):\n    kept[n] = new()  # kept.append(\nlook()": (3, False),
    "class A:\n    def __init__(s):\n        s.kept = []\n    def add(s):\n        s.kept.append(new())\n"
    "a = A()\na.add()\nlook()": (5, True),
    "class A:\n    def __init__(s):\n        s.kept = []\n    def add(s):\n        s.kept.append(new())\n"
    "    def end(s):\n        s.kept.clear()\na = A()\na.add()\nlook()": (5, False),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_source_tells_the_line_that_adds_and_whether_anything_bounds_it(source, tmp_path, monkeypatch):
    found = []

    def look():
        frames = [sys._getframe(1)]
        found.extend(census.Census(Models(), frames, lambda *_: {}, 60).holders)

    monkeypatch.setattr(census.objects, "users_modules", list)
    runpy.run_path(commands.write(tmp_path / "train.py", source), {"new": megabyte, "look": look})
    (holder,) = found
    assert (holder["where"], holder.get("only_grows", False)) == (f"train.py:{SOURCES[source][0]}", SOURCES[source][1])


def training(after_step, steps=40):
    seed()
    model, kept = mlp(), {"losses": []}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for inputs, labels in batches(steps, size=256):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        after_step(kept, loss, lambda: F.cross_entropy(model(inputs), labels), model)  # noqa: B023
    return fingerprint(model)


def summed(kept, loss, validate, model):
    kept["total"] = kept.get("total", 0) + loss


def validated(kept, loss, validate, model):
    model.eval()
    kept["losses"].append(validate())
    model.train()


def validated_in_train_mode(kept, loss, validate, model):
    kept["total"] = kept.get("total", 0) + validate()


def detached(kept, loss, validate, model):
    kept["losses"].append(validate().detach())


def episodes():
    """As in REINFORCE, one backward pass uses the graphs of a whole episode."""
    seed()
    model, log_probabilities = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for length in (30, 30, 20):
        for inputs, labels in batches(length):
            log_probabilities.append(F.cross_entropy(model(inputs), labels))
        if length == 30:  # The last one is broken off.
            optimizer.zero_grad()
            torch.stack(log_probabilities).sum().backward()
            optimizer.step()
            log_probabilities.clear()
    return fingerprint(model)


@pytest.mark.parametrize(
    ("script", "verdicts"),
    [
        (functools.partial(training, summed), [("kept['total']", "spent")]),
        (functools.partial(training, validated), [("kept['losses']", "unused")]),
        (functools.partial(training, validated_in_train_mode), [("kept['total']", "unused")]),
        (functools.partial(training, detached), []),
        (episodes, []),
    ],
    ids=["total += loss", "validation", "validation in train mode", "detached", "episodes"],
)
def test_graphs_are_blamed_only_if_no_backward_pass_has_a_use_for_them(script, verdicts, eager):
    recorded = record(script)
    assert [(name, data["verdict"]) for name, data in events(recorded.run, "kept_graphs")] == verdicts
    assert events(recorded.run, "memory") and recorded.result == script()


def test_a_window_tells_what_holds_the_memory_and_what_grew(eager, monkeypatch):
    def keep(kept, loss, validate, model):
        kept["losses"].append(megabyte())

    monkeypatch.setattr(watch._Level, "has_risen", lambda self, share=None: False)
    recorded = record(functools.partial(training, keep, steps=12), profile=["memory@4:5"])
    lines = [" ".join(line.plain.split()) for line in profile_text.describe(Store(recorded.run.path), None, 100)]
    assert lines[0] == "memory · steps 4 to 8" and lines[1].startswith("At step 9, the process held ")
    assert any(line.startswith("other tensors") and line.endswith("+5 MB") for line in lines)
    assert any(line.startswith("kept['losses'] 9 MB +5 MB ") for line in lines), lines


def test_memory_that_does_not_grow_gets_no_census(monkeypatch):
    monkeypatch.setattr(publisher, "MEMORY_SECONDS", 0)
    monkeypatch.setattr("stepscope.probe.torch.courier.Courier.memory_bytes", lambda self: 1e9)
    assert events(record(fit).run, "memory") == []


def test_growth_on_an_accelerator_brings_ever_rarer_censuses(monkeypatch):
    device, sizes = simulate_accelerator(monkeypatch), iter(range(0, 10**12, 20 * MB))
    device.memory_allocated = lambda _: next(sizes)
    monkeypatch.setattr(publisher, "MEMORY_SECONDS", 0)
    monkeypatch.setattr(watch, "FREE_SECONDS", 600)
    monkeypatch.setattr(watch, "UNPROMPTED_SECONDS", 0)
    assert 10 <= len(events(record(lambda: fit(steps=50)).run, "memory")) <= 18


@pytest.mark.parametrize("broken", ["Census", "dataset_objects"])
def test_a_fault_in_the_census_leaves_the_training_and_the_other_features(broken, monkeypatch, capsys):
    def script():
        return fit(feed=DataLoader(list(batches(6)), None, num_workers=1))

    monkeypatch.setattr(watch, broken, lambda *_: 1 / 0)
    recorded = record(script, faults_expected=True, profile=["memory@2:1"])
    assert recorded.result == script() and len(recorded.steps()) == 6
    assert [data["outcome"] for _, data in events(recorded.run, "window")] == ["failed"]
    assert list(recorded.worker.disabled) == ["the census of memory"]
    assert len(commands.warnings_in(capsys.readouterr().err)) == 1


@pytest.mark.parametrize(("pack", "noted"), [(list, ["Paths.paths"]), (np.array, [])])
def test_a_dataset_of_many_python_objects_is_noted_when_workers_get_it(pack, noted):
    class Paths(Dataset):
        def __init__(self):
            self.paths = pack([f"{number:011}.jpg" for number in range(120_000)])

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.ones(20), index

    found = events(record(lambda: fit(feed=DataLoader(Paths(), num_workers=1))).run, "dataset_objects")
    assert [name for name, _ in found] == noted
    assert all(data["bytes"] == pytest.approx(120_000 * sys.getsizeof("0" * 15), rel=0.01) for _, data in found)


def chained(outer, inner, attribute):
    setattr(outer, attribute, inner)
    return outer


CUDA_ERROR = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of")
BUS_ERROR = RuntimeError("DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that")


@pytest.mark.parametrize(
    ("error", "memory"),
    [
        (CUDA_ERROR, "device"),
        (RuntimeError("CUDA error: out of memory"), "device"),
        (RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GiB"), "device"),
        (MemoryError(), "host"),
        (OSError(12, "Cannot allocate memory"), "host"),
        (chained(RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly"), BUS_ERROR, "__cause__"), "shared"),
        (RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device"), "shared"),
        (chained(SystemExit(1), CUDA_ERROR, "__context__"), "device"),
        (chained(SystemExit(0), CUDA_ERROR, "__context__"), None),
        (chained(KeyError("a bug in the retry"), CUDA_ERROR, "__context__"), None),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), None),
        (OSError(28, "No space left on device"), None),
    ],
)
def test_an_exception_says_which_memory_ran_out(error, memory):
    assert (exhaustion(error) or (None, None))[1] == memory


def test_the_size_of_the_request_is_read_from_the_message():
    with pytest.raises(MemoryError) as caught:
        np.empty(2**50, np.uint8)
    assert [describe(error)[1]["requested"] for error in (CUDA_ERROR, caught.value)] == [1.5 * 2**30, 2**50]


def test_an_error_that_the_script_catches_is_none():
    def find_batch_size():
        with contextlib.suppress(RuntimeError):
            torch.empty(2**50)
        fit()

    assert record(find_batch_size).outcomes["out_of_memory"] == "clear"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
def test_a_script_that_runs_out_of_memory_is_told_what_held_it():
    script = """\
        import resource, torch
        model, outputs = torch.nn.Linear(8, 8), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1000):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            if step == 2:
                size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (size + 300_000_000, resource.RLIM_INFINITY))
            outputs.append(torch.ones(10_000_000))
    """
    result = commands.stepscope("run", "--out", "run", commands.write("train.py", script))
    assert result.returncode == 1 and not commands.warnings_in(result.stderr)
    (finding,) = (
        found for f in stepscope.open("run").findings for found in (f, *f.symptoms) if found.rule == "out_of_memory"
    )
    assert (finding.severity, finding.where, finding.evidence["requested_bytes"]) == ("error", "train.py:11", 40 * MB)
    assert "The largest holder was `outputs`" in finding.message
    assert finding.fix == "Keep less in `outputs`, which train.py:11 adds to."


@pytest.mark.gpu
@needs_cuda
def test_graphs_that_fill_a_gpu_are_named_as_the_cause_of_its_error():
    script = """\
        import time, torch
        torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.get_device_properties(0).total_memory)
        model, losses = torch.nn.Sequential(torch.nn.Linear(1000, 1000), torch.nn.ReLU()).cuda(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        while True:
            optimizer.zero_grad()
            model.train()(torch.randn(4, 1000, device="cuda")).mean().backward()
            optimizer.step()
            losses.append(model.eval()(torch.randn(500, 1000, device="cuda")).mean())
            time.sleep(0.03)
    """
    commands.stepscope("run", "--out", "run", commands.write("train.py", script))
    finding = stepscope.open("run").findings[0]
    assert (finding.rule, finding.severity, finding.subject) == ("gpu_memory_increase", "error", "losses")
    assert [symptom.subject for symptom in finding.symptoms] == ["cuda:0"]
