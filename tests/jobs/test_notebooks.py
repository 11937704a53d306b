"""The example notebooks run from top to bottom, and their charts have data."""

import base64
import shutil
from pathlib import Path

import nbformat
import numpy as np
from nbclient import NotebookClient
from support.needs import ROOT

import stepscope
from stepscope.store.catalog import list_runs

FIGURE = "application/vnd.plotly.v1+json"


def points_in(values):
    """Plotly packs long arrays."""
    if isinstance(values, dict):
        return np.isfinite(np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"])).sum()
    return sum(value is not None for value in np.ravel(values))


def executed(name):
    """The number of values in each chart that is shown, and all plain output."""
    shutil.copytree(ROOT / "examples/sagemaker", ".", dirs_exist_ok=True)
    notebook = nbformat.read(name, as_version=4)
    NotebookClient(notebook, timeout=300, extra_arguments=["--HistoryManager.enabled=False"]).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    charts = [output.data[FIGURE]["data"] for output in outputs if FIGURE in output.get("data", {})]
    text = "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    assert Path("output/ProfilerReport/profiler-output/profiler-report.html").stat().st_size > 10**6
    return [sum(points_in(trace.get("z", trace["y"])) for trace in chart) for chart in charts], text


def test_the_profiled_job_gives_charts_tensors_a_report_and_a_model():
    points, text = executed("profiled_job.ipynb")
    assert len(points) == 6 and min(points) >= 5
    assert "'gradient/Sequential_0.weight': [0, 50" in text and "'5.weight': (10, 4096)" in text
    single, ddp = (stepscope.open(folder.path) for folder in list_runs())
    assert (set(single.steps().worker), set(ddp.steps().worker)) == ({"main"}, {"rank0", "rank1"})


def test_the_starved_training_is_found_and_gets_workers():
    points, text = executed("starved_training.ipynb")
    assert len(points) == 2 and min(points) >= 5
    assert "'ProfilerReport': 'IssuesFound'" in text and "'LossNotDecreasing': 'NoIssuesFound'" in text
    assert "Raise num_workers from 0" in text and text.count("ms a step, of which") == 2
