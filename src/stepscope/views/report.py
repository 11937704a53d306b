"""The report: one HTML file that needs no network."""

from __future__ import annotations

import importlib.util
import json
import time
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from stepscope.format.files import replace_file
from stepscope.views import wording
from stepscope.views.charts import evidence, layers, machine, style, training
from stepscope.views.overview import Overview
from stepscope.views.summary import place

CHARTED_FINDINGS = 64

_TEMPLATES = Path(__file__).with_name("templates")


def write_report(overview: Overview, path: Path) -> None:
    replace_file(path, render_report(overview))


def render_report(overview: Overview) -> str:
    curves, figures = overview.curves, []

    def placed(chart: style.Figure | None) -> dict[str, Any] | None:
        """Queue a chart for the page's script, and give what its element needs."""
        if chart is None:
            return None
        figures.append(chart)
        return {"index": len(figures) - 1, "height": chart["layout"]["height"]}

    def all_placed(charts: dict[str, style.Figure | None] | dict[str, style.Figure]) -> dict[str, Any]:
        return {title: placed(chart) for title, chart in charts.items() if chart is not None}

    findings = [
        (finding, placed(evidence.chart_for(finding, curves)) if number < CHARTED_FINDINGS else None)
        for number, finding in enumerate(overview.diagnosis.findings)
    ]
    vitals = {
        "Gradient norm, before clipping": training.gradient_norm(curves),
        "Learning rate": training.learning_rate(curves),
    }
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True, trim_blocks=True)
    environment.undefined = jinja2.StrictUndefined
    return environment.get_template("report.html").render(
        run=overview,
        wording=wording,
        place=place,
        findings=findings,
        loss=placed(training.loss(curves)),
        thinned=overview.steps > style.POINTS,
        vitals=all_placed({**vitals, **training.logged(curves)}),
        heat_maps=all_placed({title: layers.heat_map(curves, key) for key, title in layers.MEASURES.items()}),
        phases=placed(training.phases(curves)),
        system=all_placed(machine.system(curves)),
        rules=overview.diagnosis.headlines,
        details=_details(overview),
        # With every "<" escaped, no name can end the script element.
        figures=Markup(json.dumps(figures, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")),
        plotly=Markup(_plotly_script()),
    )


def _details(overview: Overview) -> dict[str, str]:
    manifest = overview.manifest
    about = {name: value for record in overview.processes for name, value in record.about.items()}
    details = {
        "Command": wording.command_line(manifest.command),
        "Folder": manifest.directory,
        "Started": time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(manifest.created)),
        "Host": ", ".join(dict.fromkeys(record.host for record in overview.processes)),
        "Git commit": manifest.git_commit or "",
        "Versions": ", ".join(f"{k} {v}" for k, v in {**about, "stepscope": manifest.stepscope_version}.items()),
    }
    return {name: value for name, value in details.items() if value}


def _plotly_script() -> str:
    """Plotly's wheel carries its JavaScript. Reading it by path spares importing the package."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("plotly is not installed", name="plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
