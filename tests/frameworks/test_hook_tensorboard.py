"""TensorBoard's own reader takes what a smdebug hook writes."""

import pytest
from support.hooks import LOSS, closed, hooked, train

from stepscope.compat.smdebug import modes

NEEDS = ["tensorboard"]


def test_losses_and_scalars_are_scalars_and_other_tensors_histograms():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    hook, model, loss = hooked(every=200, include_collections=["weights"], export_tensorboard=True)
    hook.set_mode(modes.TRAIN)
    losses = train(model, loss, 201)
    hook.save_scalar("accuracy", 0.5, timestamp=12.5)
    weight = closed(hook).tensor("MLP_fc1.weight").value(200)
    events = EventAccumulator("run/tensorboard/TRAIN", {"histograms": 0}).Reload()
    assert [(event.step, event.value) for event in events.Scalars(LOSS)] == [(0, losses[0]), (200, losses[200])]
    assert [(event.wall_time, event.value) for event in events.Scalars("scalar/accuracy")] == [(12.5, 0.5)]
    assert sorted(events.Tags()["histograms"]) == ["weights/MLP_fc1.weight", "weights/MLP_fc2.weight"]
    found = events.Histograms("weights/MLP_fc1.weight")[1].histogram_value
    assert (found.min, found.max, found.num, sum(found.bucket)) == (weight.min(), weight.max(), 32, 32)
    assert found.sum == pytest.approx(weight.sum(), abs=1e-5)
