"""The chart that shows a finding best. A rule with no entry here gets the loss."""

from __future__ import annotations

from stepscope.rules.finding import Finding
from stepscope.views.charts import layers, style, training
from stepscope.views.charts.style import Figure
from stepscope.views.curves import Curves

HEIGHT = 260

_LEVELS = {"chance": "guessing", "floor": "lowest possible"}


def chart_for(finding: Finding, curves: Curves) -> Figure | None:
    facts = finding.evidence
    own: Figure | None = None
    match finding.rule:
        case "dataloader":
            own = training.phases(curves)
        case "vanishing_gradient":
            own = layers.gradient_by_depth(curves, facts["model"])
        case "parameters_not_optimized":
            own = layers.weight_drift(curves, facts["model"], facts["parameters"])
        case "dead_relu":
            own = _at_step(layers.silent_units(curves, facts["model"], facts["layers"]), finding, curves)
        case "schedule_mismatch":
            own = training.learning_rate(curves)
        case "loss_scale_collapse":
            own = training.vital(curves, "loss_scale", "loss scale", style.ORANGE)
        case "weights_collapsing" | "exploding_tensor" | "saturated_activation" if "layers" in facts:
            measure = "weight" if finding.rule == "weights_collapsing" else "activation"
            own = layers.over_time(curves, measure, facts["model"], facts["layers"])
        case "precision_loss" | "no_gradient" if "parameters" in facts:
            own = layers.weight_drift(curves, facts["model"], facts["parameters"])
        case "gradients_not_cleared" | "clipping_misplaced":
            own = _at_step(training.gradient_norm(curves), finding, curves)
    chart = own or _at_step(training.loss(curves), finding, curves)
    if chart is None:
        return None
    for (key, label), colour in zip(_LEVELS.items(), (style.GREY, style.RED), strict=True):
        if facts.get(key) and len(curves.train):
            ends = curves.train["x"].iloc[[0, -1]]
            dashes = {"color": colour, "width": 1.4, "dash": "dash"}
            chart["data"].append(style.line(label, ends, [facts[key]] * 2, colour, mode="lines", line=dashes))
            chart["layout"]["showlegend"] = True
    if finding.rule == "overfit":  # A training loss near zero would make the axis logarithmic, and hide the rise.
        chart["layout"]["yaxis"]["type"] = "linear"
    chart["layout"]["height"] = HEIGHT
    return chart


def _at_step(chart: Figure | None, finding: Finding, curves: Curves) -> Figure | None:
    x = finding.step + curves.offsets.get(finding.evidence.get("attempt", 0), 0)
    at_the_end = len(curves.train) > 1 and x >= curves.train["x"].iloc[-1] and finding.rule != "non_finite"
    return chart if chart is None or at_the_end else style.mark(chart, x, f"step {finding.step:,}")
