"""What a user installs works, also for interpreters that have nothing of ours. No network is used."""

import importlib.metadata
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import needs
from support.commands import before_summary, execute, python, stepscope, write
from support.jobs import TINY_TRAINING, records

from stepscope import open as open_run


def with_requirements(*names):
    """The installed distributions of these names, and all that they need."""
    found, waiting = {}, list(names)
    while waiting:
        distribution = importlib.metadata.distribution(waiting.pop())
        if found.setdefault(distribution.name, distribution) is distribution:
            required = map(Requirement, distribution.requires or [])
            waiting += [need.name for need in required if not need.marker or need.marker.evaluate({"extra": ""})]
    return found.values()


def environment_with(folder, distributions):
    """A new virtual environment, with links to just these of our own packages. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    tops = {file.parts[0]: d.locate_file(file.parts[0]) for d in distributions for file in d.files}
    for name in tops.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(tops[name])
    return packages


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # By way of the source archive, as a release is built, so that a file missing from either shows.
    folder = tmp_path_factory.mktemp("dist")
    built = python("-m", "build", "--no-isolation", "--outdir", folder, needs.ROOT, cwd=folder)
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The command, installed from the wheel beside its declared dependencies and nothing else."""
    folder = tmp_path_factory.mktemp("tool")
    environment_with(folder, [found for found in with_requirements("stepscope") if found.name != "stepscope"])
    pip = ["-m", "pip", "--python", folder / "bin/python", "--disable-pip-version-check"]
    done = python(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder / "bin/stepscope"


def test_the_wheel_has_every_source_file_and_no_other_package(wheel):
    source = needs.ROOT / "src"
    files = [path for path in (source / "stepscope").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert shipped == {str(path.relative_to(source)) for path in files}
    assert {"py.typed", "probe/boot/sitecustomize.py", "views/templates/report.html"} <= {
        name.removeprefix("stepscope/") for name in shipped
    }


def test_installed_from_the_wheel_it_runs_a_script_with_no_framework_installed(installed):
    source = "import importlib.util, stepscope; stepscope.log(accuracy=0.5)\n"
    source += "print(stepscope.__file__, importlib.util.find_spec('torch'))"
    done = execute(installed, "run", "--out", "run", write("train.py", source))
    assert (done.returncode, before_summary(done.stderr)) == (0, "")
    assert done.stdout.startswith(str(installed.parents[1])) and done.stdout.endswith(" None\n")
    assert "No training was seen" in Path("run/report.html").read_text()
    assert list(open_run("run").scalars()["value"]) == [0.5]


def test_installed_from_the_wheel_it_watches_an_interpreter_that_has_only_torch_and_numpy(installed):
    environment_with(Path("theirs").absolute(), with_requirements("torch", "numpy"))
    assert "No module named 'stepscope'" in execute("theirs/bin/python", "-c", "import stepscope").stderr
    source = """
import importlib.util
print([name for name in ("pandas", "psutil", "pyarrow", "rich") if importlib.util.find_spec(name)])
for _ in range(5):
    step()
"""
    write("train.py", TINY_TRAINING + source)
    done = execute(installed, "run", "--out", "run", "--python", "theirs/bin/python", "train.py")
    assert (done.returncode, done.stdout, before_summary(done.stderr)) == (0, "[]\n", "")
    run = open_run("run")
    assert (len(run.steps()), len(run.stats(kind="gradient")) > 0) == (5, True)
    assert "5 steps" in Path("run/report.html").read_text()


def test_the_probe_runs_on_python_3_9():
    write(
        "train.py",
        """
        import importlib, pathlib
        import numpy, stepscope

        # The adapter for PyTorch cannot be imported without it, but its syntax can be checked.
        home = pathlib.Path(stepscope.__file__).parent
        for path in [*home.glob("format/**/*.py"), *home.glob("probe/**/*.py")]:
            compile(path.read_bytes(), path, "exec")
            if path.parent.parent == home and path.stem != "__init__":
                importlib.import_module(f"stepscope.{path.parent.name}.{path.stem}")

        with stepscope.watch():
            for number in range(3):
                stepscope.log(accuracy=numpy.float32(number / 4))
        raise ValueError("at the end")
        """,
    )
    done = stepscope("run", "--out", "run", "--python", needs.old_python(), "train.py")
    assert "Crash   ValueError: at the end" in done.stderr
    assert list(open_run("run").scalars("accuracy")["value"]) == [0, 0.25, 0.5]
    (worker,) = records("run", "worker")
    assert (worker.about["python"][:4], worker.disabled) == ("3.9.", {})
