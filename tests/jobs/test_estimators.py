"""What a script sees in a job, and what becomes of the job. These scripts do not train, so they start quickly."""

import datetime
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.commands import python, stepscope, wait_until, write
from support.estimators import VERSIONS, archive_members, estimator, processes_of, wait_for_stage
from support.needs import old_python

from stepscope.compat import sagemaker
from stepscope.compat.sagemaker.exceptions import UnexpectedStatusException, client_error
from stepscope.compat.sagemaker.pytorch import PyTorch
from stepscope.compat.sagemaker.stored_job import StoredJob
from stepscope.compat.sagemaker.tensorflow import TensorFlow
from stepscope.compat.sagemaker.xgboost import XGBoost

TELLING = """
import json, os, sys
env = dict(os.environ)
channels = {name: sorted(os.listdir(env[f"SM_CHANNEL_{name.upper()}"])) for name in json.loads(env["SM_CHANNELS"])}
seen = {"argv": sys.argv, "env": env, "channels": channels, "cwd": sorted(os.listdir()), "python": sys.executable}
with open(os.path.join(os.environ["SM_MODEL_DIR"], os.environ["SM_CURRENT_HOST"] + ".json"), "w") as file:
    json.dump(seen, file)
"""
SAVING = """
import os, signal, sys, time
def save(*_):
    open(os.path.join(os.environ["SM_MODEL_DIR"], "weights"), "w").write("partial")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(600)
"""


def seen_by(job, host="algo-1"):
    return json.loads(archive_members(job.model_data)[f"{host}.json"])


def test_a_script_gets_its_code_channels_and_hyperparameters_and_leaves_a_model(capsys):
    write("src/helper.py", "CACHE = '/opt/ml/input/data/train/cache'")
    write("lib/shared.py", "")
    write("data/a.csv", "1")
    write("data/deep/b.csv", "2")
    more = "import helper, sagemaker\nprint('loss: 0.5\\nloss: 0.25', sagemaker.Session().default_bucket())\n"
    more += "open(os.environ['SM_OUTPUT_DATA_DIR'] + '/plot.txt', 'w').write('x')"
    write("src/train.py", TELLING + more)
    session = sagemaker.Session()
    hostile = "$(touch pwned); `id` 'a b'"
    job = PyTorch(
        "train.py",
        source_dir="./src",
        dependencies=["lib"],
        hyperparameters={"gpu": True, "k": None, "text": hostile, "dims": [1, 2], "map": {"b": 1, "a": 2}}
        | {"save-to": "/opt/ml/checkpoints"},
        environment={"API_TOKEN": "hunter2"},
        metric_definitions=[{"Name": "loss", "Regex": r"loss: ([\d.]+)"}],
        **VERSIONS,
    )
    channels = {
        "train": session.upload_data("data", key_prefix="d"),
        "valid": f"file://{Path('data/a.csv').absolute()}",
    }
    job.fit({**channels, "extra": sagemaker.TrainingInput(s3_data=channels["train"] + "/deep/")}, wait=False)
    write("src/helper.py", "raise SystemExit('the snapshot was not used')")
    name, notices = job.latest_training_job.job_name, capsys.readouterr().err.splitlines()
    sagemaker.Session().logs_for_job(job_name=name, wait=True)

    assert re.fullmatch(r"pytorch-training-\d{4}(-\d\d){5}-\d{3}", name)
    assert len(notices) == 2 and "instance_type='ml.p3.2xlarge', framework_version='1.6.0'" in notices[0]
    assert "(helper.py:1) use $SM_CHANNEL_TRAIN/cache" in notices[1] and "$SM_CHECKPOINT_DIR" in notices[1]
    seen, log = seen_by(job), capsys.readouterr().out
    env = seen["env"]
    assert seen["argv"] == [
        *("train.py", "--dims", "[1, 2]", "--gpu", "True", "-k", "", "--map", "a=2,b=1"),
        *("--save-to", env["SM_CHECKPOINT_DIR"], "--text", hostile),
    ]
    assert seen["channels"] == {"extra": ["b.csv"], "train": ["a.csv", "deep"], "valid": ["a.csv"]}
    assert seen["cwd"] == ["helper.py", "lib", "train.py"]
    expected = {"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1", "SM_HP_GPU": "true", "SM_HP_K": ""}
    assert (expected | {"TRAINING_JOB_NAME": name, "API_TOKEN": "hunter2"}).items() <= env.items()
    assert env["SM_NUM_GPUS"].isdecimal() and json.loads(env["SM_TRAINING_ENV"])["job_name"] == name
    assert json.loads(Path(env["SM_INPUT_CONFIG_DIR"], "hyperparameters.json").read_text())["gpu"] == "true"

    bucket = session.default_bucket()
    assert (job.output_path, job.model_data) == (f"s3://{bucket}/", f"s3://{bucket}/{name}/output/model.tar.gz")
    assert archive_members(job.model_data.replace("model.tar", "output.tar")) == {"plot.txt": b"x"}
    assert "helper.py" in archive_members(env["SM_MODULE_DIR"])
    assert re.search(rf"Training - .*loss: 0.25 {bucket}.*Completed - .*Billable seconds: \d+\n$", log, re.DOTALL)
    description = job.latest_training_job.describe()
    stages = [stage["Status"] for stage in description["SecondaryStatusTransitions"]]
    assert stages == ["Starting", "Downloading", "Training", "Uploading", "Completed"]
    assert description["CreationTime"] <= description["TrainingEndTime"] <= datetime.datetime.now(datetime.UTC)
    assert [(metric["MetricName"], metric["Value"]) for metric in description["FinalMetricDataList"]] == [
        ("loss", 0.25)
    ]
    assert "ProfilerReport" in session.list_s3_files(bucket, f"{name}/rule-output")[0]
    session.download_data("rules", bucket, f"{name}/rule-output")
    assert len(list(Path("rules").glob("ProfilerReport-*/profiler-output/profiler-report.html"))) == 1
    run_files = [file for file in StoredJob(name).run.path.rglob("*") if file.is_file()]
    assert [file for file in run_files if b"hunter2" in file.read_bytes()] == []

    attached = PyTorch.attach(name)
    assert (attached.model_data, attached.hyperparameters()["text"]) == (job.model_data, json.dumps(hostile))
    assert name in stepscope("ls").stdout and name in stepscope("ls", "--jobs", cwd="/").stdout
    assert "loss: 0.25" in stepscope("logs", name, cwd="/").stdout
    with pytest.raises(client_error(), match="exists already"):
        job.fit(job_name=name)
    with pytest.raises(client_error(), match="has ended already"):
        job.update_profiler(system_monitor_interval_millis=100)


def test_a_job_outlives_the_program_that_called_fit():
    write("train.py", f"import os, time\nwhile not os.path.exists({str(Path('go').absolute())!r}): time.sleep(0.05)")
    caller = f"""
        import os, stepscope
        stepscope.compat.install()
        from sagemaker.mxnet.estimator import MXNet
        MXNet("train.py", **{VERSIONS}, rules=[]).fit(wait=False, job_name="orphan")
        os.killpg(0, 9)
    """
    assert python(write("caller.py", caller), start_new_session=True).returncode == -9
    assert sagemaker.Session().describe_training_job("orphan")["TrainingJobStatus"] == "InProgress"
    Path("go").touch()
    description = sagemaker.Session().wait_for_job("orphan")
    assert description["TrainingJobStatus"] == "Completed" and "ProfilerRuleConfigurations" not in description


def test_a_failed_script_gives_its_error_and_keeps_its_data_and_report():
    job = estimator(TELLING + "raise KeyError('no such column')")
    with pytest.raises(UnexpectedStatusException, match=r"^Error for Training job \S+: Failed. Reason: ") as raised:
        job.fit(logs=False)
    assert "ExitCode 1" in str(raised.value) and "KeyError: 'no such column'" in str(raised.value)
    assert raised.value.actual_status == "Failed" and seen_by(job)["argv"] == ["train.py"]
    assert StoredJob(job.latest_training_job.name).run.report.exists()


def test_a_stopped_job_stores_what_its_script_saved(caplog):
    job = estimator(SAVING, rules=[], debugger_hook_config=False)
    job.fit(wait=False)
    wait_until(lambda: "ready" in StoredJob(job.latest_training_job.name).run.output.read_text())
    job.latest_training_job.stop()
    assert job.latest_training_job.describe()["TrainingJobStatus"] in ("Stopping", "Stopped")
    job.logs()
    assert (job.latest_training_job.describe()["SecondaryStatus"], "was stopped" in caplog.text) == ("Stopped", True)
    assert archive_members(job.model_data) == {"weights": b"partial"}
    assert (job.latest_job_debugger_artifacts_path(), job.latest_job_tensorboard_artifacts_path()) == (None, None)


def test_a_job_is_stopped_at_its_time_limit():
    job = estimator("import time; time.sleep(600)", train_max_run=1, disable_profiler=True)
    job.fit(logs="None")
    description = job.latest_training_job.describe()
    assert (description["TrainingJobStatus"], description["SecondaryStatus"]) == ("Stopped", "MaxRuntimeExceeded")


def test_a_job_whose_supervisor_is_killed_is_described_as_failed():
    job = estimator(SAVING)
    job.fit(wait=False)
    wait_for_stage(job.latest_training_job)
    run = StoredJob(job.latest_training_job.name).run
    os.kill(json.loads(run.job.read_text())["keeper"]["pid"], 9)
    with pytest.raises(UnexpectedStatusException, match="supervisor was killed"):
        job.logs()
    wait_until(lambda: not processes_of(run.path))


def test_hosts_share_sharded_data_a_checkpoint_folder_and_one_model():
    for number in range(3):
        write(f"data/{number}", "x")
    session = sagemaker.Session()
    checkpoints = session.upload_data(write("last.pt", "old"), key_prefix="checkpoints").rpartition("/")[0]
    more = "import shutil\nos.chdir(env['SM_CHECKPOINT_DIR'])\nshutil.copy('last.pt', env['SM_CURRENT_HOST'])"
    job = estimator(TELLING + more + "\nprint('done')", TensorFlow, instance_count=2, checkpoint_s3_uri=checkpoints)
    job.fit(sagemaker.TrainingInput(session.upload_data("data", key_prefix="shards"), distribution="ShardedByS3Key"))
    first, second = seen_by(job), seen_by(job, "algo-2")
    assert (first["channels"], second["channels"]) == ({"training": ["0", "2"]}, {"training": ["1"]})
    assert second["env"]["SM_HOSTS"] == '["algo-1","algo-2"]' and second["argv"][1] == "--model_dir"
    assert json.loads(job.hyperparameters()["model_dir"]) == f"{job.output_path}{job.latest_training_job.name}/model"
    assert session.read_s3_file(session.default_bucket(), "checkpoints/algo-2") == "old"
    assert "[algo-2] done\n" in StoredJob(job.latest_training_job.name).run.output.read_text()


def test_when_one_host_fails_the_others_end():
    script = 'if [ "$SM_CURRENT_HOST" = algo-2 ]; then echo "out of luck"; exit 7; fi\nsleep 600\n'
    job = estimator(script, XGBoost, "train.sh", instance_count=2, rules=[])
    with pytest.raises(UnexpectedStatusException, match=r"ExitCode 7\nErrorMessage .*out of luck"):
        job.fit()
    wait_until(lambda: not processes_of(StoredJob(job.latest_training_job.name).run.path))


def test_requirements_go_into_an_environment_of_the_job_which_also_sees_the_chosen_interpreters_packages():
    write("src/requirements.txt", "\ufeff--no-index\r\n./only_here-1-py3-none-any.whl\r\nnumpy\r\n")
    with zipfile.ZipFile("src/only_here-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("only_here.py", "")
        wheel.writestr("only_here-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: only-here\nVersion: 1\n")
        wheel.writestr("only_here-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("only_here-1.dist-info/RECORD", "")
    write("src/train.py", TELLING + "import numpy, only_here\nassert sys.version_info[:2] == (3, 9)")
    job = PyTorch("train.py", source_dir="src", python=old_python(), rules=[], **VERSIONS)
    job.fit()
    assert Path(seen_by(job)["python"]).is_relative_to(StoredJob(job.latest_training_job.name).workspace)
    for interpreter in (old_python(), sys.executable):
        assert subprocess.run([interpreter, "-c", "import only_here"], capture_output=True).returncode == 1


def test_requirements_that_cannot_be_installed_fail_the_job():
    write("src/requirements.txt", "--no-index\nno-such-thing\n")
    job = PyTorch(Path(write("src/train.py", "")).name, source_dir="src", **VERSIONS)
    with pytest.raises(UnexpectedStatusException, match="pip could not install"):
        job.fit()
    assert "failed" in stepscope("ls").stdout
