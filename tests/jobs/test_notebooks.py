"""The example notebooks run from top to bottom, and their charts have data."""

import json
import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from support.needs import ROOT

import stepscope
from stepscope.store.catalog import list_runs

POINTS_IN_CHARTS = """
import json
charts = {name: value.figure for name, value in list(globals().items()) if type(value).__module__.count(".notebook_utils.") and hasattr(value, "figure")}
sizes = lambda trace: [len(trace[key]) for key in ("x", "y", "z") if key in trace and trace[key] is not None]
print(json.dumps({name: max(size for trace in figure.data for size in sizes(trace)) for name, figure in charts.items()}))
"""  # noqa: E501


def executed(name):
    """The points in each chart, the number of charts that were shown, and all plain output."""
    shutil.copytree(ROOT / "examples/sagemaker", ".", dirs_exist_ok=True)
    notebook = nbformat.read(name, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(POINTS_IN_CHARTS))
    NotebookClient(notebook, timeout=300, extra_arguments=["--HistoryManager.enabled=False"]).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output for output in outputs if "Plotly.newPlot" in output.get("data", {}).get("text/html", "")]
    text = "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    assert Path("output/ProfilerReport/profiler-output/profiler-report.html").stat().st_size > 10**6
    return json.loads(outputs[-1].text), len(shown), text


def test_the_profiled_job_gives_charts_tensors_a_report_and_a_model():
    points, shown, text = executed("profiled_job.ipynb")
    assert len(points) == shown == 6 and min(points.values()) > 1
    assert "'gradient/Sequential_0.weight': [0, 50" in text and "'5.weight': (10, 4096)" in text
    single, ddp = (stepscope.open(folder.path) for folder in list_runs())
    assert (set(single.steps().worker), set(ddp.steps().worker)) == ({"main"}, {"rank0", "rank1"})


def test_the_starved_training_is_found_and_gets_workers():
    points, shown, text = executed("starved_training.ipynb")
    assert len(points) == shown == 2 and min(points.values()) > 1
    assert "'ProfilerReport': 'IssuesFound'" in text and "'LossNotDecreasing': 'NoIssuesFound'" in text
    assert "Raise num_workers from 0" in text and text.count("ms a step, of which") == 2
