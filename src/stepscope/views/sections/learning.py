"""How the model learns: the loss with the other vitals, and the layers."""

from __future__ import annotations

from stepscope.views.charts import layers, style, training
from stepscope.views.overview import Overview
from stepscope.views.sections.section import Section, Tabs, chart, section


def loss(run: Overview) -> Section:
    curves = run.curves
    vitals = {
        "Gradient norm, before clipping": training.gradient_norm(curves),
        "Learning rate": training.learning_rate(curves),
        **training.logged(curves),
    }
    thinned = "The curves are thinned; each stretch keeps its lowest and highest value."
    return section(
        [f"{run.loss}.", thinned if run.steps > style.POINTS else None] if run.loss else [],
        [chart("", training.loss(curves), wide=True), *(chart(title, figure) for title, figure in vitals.items())],
    )


def by_layer(run: Overview) -> Section:
    maps = [
        found for key, title in layers.MEASURES.items() if (found := chart(title, layers.heat_map(run.curves, key)))
    ]
    line = "Layers from first to last, at the steps that were sampled. Sizes are root mean squares; red is NaN or inf."
    return section([line], [Tabs([*maps])]) if maps else Section()
