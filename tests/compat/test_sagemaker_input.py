"""What `fit` and a session refuse, and how they keep objects. No job is started."""

import io
import json
import os
import sys
import tarfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from support.commands import write
from support.estimators import VERSIONS, estimator

from stepscope import StepscopeError
from stepscope.compat import sagemaker
from stepscope.compat.sagemaker import distribution
from stepscope.compat.sagemaker.debugger import DebuggerHookConfig, ProfilerConfig, ProfilerRule, Rule, rule_configs
from stepscope.compat.sagemaker.estimator import Estimator
from stepscope.compat.sagemaker.exceptions import client_error
from stepscope.compat.sagemaker.pytorch import PyTorch
from stepscope.compat.sagemaker.s3 import S3Downloader, S3Uploader
from stepscope.compat.smdebug.profiler.utils import str2bool
from stepscope.format import home
from stepscope.format.job_state import JobState, read_job
from stepscope.format.layout import RunFolder
from stepscope.format.processes import ProcessRecord
from stepscope.jobs import archives, code

BUCKET = home.local_bucket("us-east-1")


@pytest.fixture(autouse=True)
def _a_home_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv(home.HOME_VARIABLE, str(tmp_path / "home"))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setitem(sys.modules, "s3fs", None)


@pytest.mark.parametrize(
    ("options", "fit", "message"),
    [
        ({"entry_point": "trian.py"}, {}, "no entry point trian.py. Did you mean train.py"),
        ({"source_dir": "data", "entry_point": "data/rows"}, {}, "Did you mean rows"),
        ({"source_dir": "nowhere"}, {}, "source folder nowhere does not exist"),
        ({"source_dir": "data", "entry_point": "../train.py"}, {}, "lies outside that folder"),
        ({"dependencies": ["nowhere"]}, {}, "dependency nowhere does not exist"),
        ({"python": "python0"}, {}, "python0 is not an executable"),
        ({"instance_count": 0}, {}, "instance_count is 0"),
        ({"max_run": -1}, {}, "max_run is -1"),
        ({"hyperparameters": {"a=b": 1}}, {}, "'a=b' cannot be passed on"),
        ({"hyperparameters": {"f": print}}, {}, "the hyperparameter 'f'"),
        ({"hyperparameters": {"long": "x" * 200_000}}, {}, "the limit is 100,000"),
        ({"metric_definitions": [{"Name": "a", "Regex": "no group"}]}, {}, "a group around the number"),
        ({"distribution": {"torch_distibuted": {"enabled": True}}}, {}, "Did you mean 'torch_distributed'"),
        ({"distribution": {"mpi": {"enabled": True}}, "hyperparameters": {"sep": ":"}}, {}, "start of a program"),
        ({"rules": [Rule.sagemaker(rule_configs.overfit(), rule_parameters={"patience": "x"})]}, {}, "patience"),
        ({"debugger_hook_config": DebuggerHookConfig(hook_parameters={"save_interval": "x"})}, {}, "hook_config"),
        ({"debugger_hook_config": DebuggerHookConfig(hook_parameters={"include_regex": "("})}, {}, "hook_config"),
        ({"output_path": f"s3://{BUCKET}/../out"}, {}, "would leave its bucket"),
        ({"output_path": "s3://someones-bucket/out"}, {}, r"is remote: install stepscope\[s3\]"),
        ({}, {"job_name": "../up"}, "cannot name a job"),
        ({}, {"job_name": "x" * 64}, "cannot name a job"),
        ({}, {"logs": "Everything"}, "logs is 'Everything'"),
        ({}, {"inputs": "data"}, "such as file:///"),
        ({}, {"inputs": {"train": 3}}, "channel 'train' is 3"),
        ({}, {"inputs": {"../up": "file://data"}}, "cannot name a channel"),
        ({}, {"inputs": "file://dat"}, "nothing lies at file://dat"),
        ({}, {"inputs": f"s3://{BUCKET}/missing"}, "channel 'training' is empty"),
        ({}, {"inputs": "s3://someones-bucket/data"}, "is remote"),
        ({"input_mode": "Pipe"}, {"inputs": "file://data"}, "Use 'File' or 'FastFile'"),
    ],
)
def test_bad_input_fails_in_fit_and_leaves_no_job(options, fit, message):
    write("data/rows", "1")
    job = PyTorch(**{"entry_point": write("train.py", ""), **VERSIONS, **options})
    with pytest.raises(ValueError, match=message):
        job.fit(**fit)
    assert (job.latest_training_job, list(home.home().glob("[jr]*/*"))) == (None, [])
    assert list(home.home().glob("buckets/*/*")) == []


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"rules": [rule_configs.overfit()]}, RuntimeError),
        ({"disable_profiler": True, "profiler_config": ProfilerConfig()}, RuntimeError),
        ({"disable_profiler": True, "rules": [ProfilerRule.sagemaker(rule_configs.BatchSize())]}, RuntimeError),
        ({"profiler_config": ProfilerConfig(system_monitor_interval_millis=300)}, client_error()),
        ({"role": None}, ValueError),
        ({"py_version": None}, ValueError),
    ],
)
def test_settings_that_contradict_each_other_raise_as_in_the_sdk(options, error):
    with pytest.raises(error):
        estimator("", **options).fit()


def test_calls_that_need_a_job_or_a_script_say_so():
    with pytest.raises(ValueError, match="Call fit first"):
        estimator("").update_profiler(system_monitor_interval_millis=100)
    with pytest.raises(ValueError, match="Give a script"):
        Estimator("registry/xgboost:1", "Role").fit()
    with pytest.raises(client_error(), match="there is no training job 'nobody'"):
        PyTorch.attach("nobody")


def test_a_misspelt_argument_is_pointed_out(capsys):
    estimator("", hyperparamters={"a": 1}, use_spot_instances=True)
    assert capsys.readouterr().err.count("Did you mean") == 1


def test_scripts_parse_their_switches_with_smdebugs_function():
    assert [str2bool(text) for text in ("True", "off", False)] == [True, False, False]
    with pytest.raises(ValueError, match="no truth value"):
        str2bool("maybe")


def test_numpy_values_and_paths_are_hyperparameters_too():
    job = estimator("", hyperparameters={"rate": np.float32(0.5), "data": Path("a/b")})
    assert job.hyperparameters() == {"rate": "0.5", "data": '"a/b"'}


def test_objects_are_listed_and_downloaded_by_prefix():
    for name in ("data/a.txt", "data/deep/b ü.txt"):
        write(name, name)
    session = sagemaker.Session()
    assert session.upload_data("data", key_prefix="set/") == f"s3://{BUCKET}/set"
    assert S3Uploader.upload("data/a.txt", f"s3://{BUCKET}/set-2") == f"s3://{BUCKET}/set-2/a.txt"
    assert session.list_s3_files(BUCKET, "se") == ["set-2/a.txt", "set/a.txt", "set/deep/b ü.txt"]
    assert session.list_s3_files(BUCKET, "set/d") == ["set/deep/b ü.txt"]
    assert len(session.list_s3_files(BUCKET, "")) == 3 and session.list_s3_files(BUCKET, "none") == []
    assert session.download_data("all", BUCKET, "set") == ["all/a.txt", "all/deep/b ü.txt"]
    assert session.download_data("by-uri", BUCKET, f"s3://{BUCKET}/set/deep/") == ["by-uri/b ü.txt"]
    assert S3Downloader.download(f"s3://{BUCKET}/set/a.txt", "one") == ["one/a.txt"]
    assert session.read_s3_file(BUCKET, "set/deep/b ü.txt") == "data/deep/b ü.txt"
    with pytest.raises(client_error(), match="no object"):
        session.read_s3_file(BUCKET, "set/none")
    for key in ("..", "a/../../b"):
        with pytest.raises(ValueError, match="would leave its bucket"):
            session.list_s3_files(BUCKET, key)


def test_a_bucket_of_the_users_own_is_never_local():
    session = sagemaker.Session(default_bucket="mine")
    with pytest.raises(ValueError, match="is remote"):
        session.upload_data(write("a", ""))
    assert (session.default_bucket(), home.home().exists()) == ("mine", False)


def packed(*members):
    with tarfile.open("a.tar.gz", "w:gz") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member, io.BytesIO())
    return Path("a.tar.gz")


@pytest.mark.parametrize(
    "members",
    [
        [("../up", tarfile.REGTYPE, "")],
        [("/absolute", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "../..")],
        [("link", tarfile.LNKTYPE, "../secret")],
        [("a/here", tarfile.SYMTYPE, ".."), ("a/here/../up", tarfile.REGTYPE, "")],
        [("pipe", tarfile.FIFOTYPE, "")],
    ],
)
def test_no_member_of_an_archive_leaves_its_folder(members):
    with pytest.raises(StepscopeError, match="outside its folder"):
        archives.unpack(packed(("fine", tarfile.REGTYPE, ""), *members), Path("in/out"), "the model")
    assert os.listdir() == ["a.tar.gz"]


def test_a_snapshot_leaves_out_environments_and_runs_and_refuses_too_much(monkeypatch):
    for name in ("train.py", "pkg/model.py", "env/pyvenv.cfg", ".git/HEAD", "stepscope-runs/a/run.json"):
        write(f"src/{name}", "x")
    Path("src/pkg/circle").symlink_to("..")
    code.snapshot("train.py", "src", [], Path("copy"))
    assert sorted(str(file) for file in Path("copy").rglob("*.*")) == ["copy/pkg/model.py", "copy/train.py"]
    monkeypatch.setattr(code, "LARGEST_BYTES", 1)
    with pytest.raises(StepscopeError, match="pass it as a channel"):
        code.snapshot("train.py", "src", [], Path("other"))


def test_hosts_divide_the_gpus_and_torchrun_starts_a_process_for_each(monkeypatch):
    monkeypatch.setattr(distribution, "_visible_gpus", lambda: list("abcde"))
    reserved = distribution.hyperparameters_of({"pytorchddp": {"enabled": True}}) | {"sagemaker_program": "t.py"}
    launch = distribution.Launch(reserved, "python", 2)
    assert [launch.variables(host)["CUDA_VISIBLE_DEVICES"] for host in (0, 1)] == ["a,b", "c,d"]
    assert {"--nnodes=2", "--node-rank=1", "--nproc-per-node=2"} <= set(launch.command(1, []))


def test_a_job_from_before_the_last_boot_has_failed_however_fresh_its_heartbeat(monkeypatch):
    folder = RunFolder(".")
    keeper = ProcessRecord("launcher", "launcher", pid_space="an earlier boot/1", heartbeat=time.time() - 20)
    folder.job.write_text(json.dumps(asdict(JobState(keeper, "/", 1, [("training", 0.0)]))))
    for uptime, outcome in ((3600, None), (10, "failed")):
        monkeypatch.setattr(time, "clock_gettime", lambda clock, uptime=uptime: uptime)
        assert read_job(folder).outcome == outcome
