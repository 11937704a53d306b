"""Real servers. Most of their handlers need no torch, so that they start at once."""

import io
import json
import os
import pickle
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.commands import python, stepscope, wait_until, write
from support.endpoints import archive, connection_to, deployed, processes_of, send
from support.jobs import has_ended
from support.needs import old_python

from stepscope import StepscopeError
from stepscope.compat import sagemaker
from stepscope.compat.sagemaker.deserializers import CSVDeserializer, JSONDeserializer
from stepscope.compat.sagemaker.exceptions import client_error
from stepscope.compat.sagemaker.model_monitor import DataCaptureConfig
from stepscope.compat.sagemaker.pytorch import PyTorchModel, PyTorchPredictor
from stepscope.compat.sagemaker.serializers import CSVSerializer, JSONSerializer
from stepscope.compat.smdebug import modes
from stepscope.compat.smdebug.trials import create_trial
from stepscope.jobs import endpoints

ClientError = client_error()

AS_JSON = {"serializer": JSONSerializer(), "deserializer": JSONDeserializer()}
LARGEST = 100_000

# It evaluates what it is sent, so one server can play every kind of handler.
PUPPET = """
    import ctypes, os, subprocess, sys, time, json
    import sagemaker, smdebug

    def model_fn(model_dir):
        print("loading", os.getpid())
        return model_dir

    def fail():
        raise KeyError("no such label")

    class BaseInferenceToolkitError(Exception):
        def throw(self):
            self.status_code, self.message = 422, "too blurred"
            raise self

    def meet(folder):
        open(f"{folder}/{os.getpid()}", "w").close()
        while len(os.listdir(folder)) < 2:
            time.sleep(0.01)
        return os.getpid()

    def transform_fn(model, body, content_type, accept, context):
        if content_type != "application/json":
            return [type(body).__name__, len(body), content_type, accept]
        value = eval(json.loads(body))
        return value if isinstance(value, (tuple, set)) else json.dumps(value)
"""


def puppet(folder, **options):
    return deployed(
        archive(folder / "puppet.tar.gz", {"code/inference.py": PUPPET, "w/a.txt": "7"}), AS_JSON, **options
    )


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    session = sagemaker.Session(boto_session=type("Boto", (), {"region_name": "eu-north-1"}))
    env = {"tensors_output": "$HOME `a b`", "TS_MAX_REQUEST_SIZE": LARGEST}
    with puppet(tmp_path_factory.mktemp("shared"), env=env, sagemaker_session=session, model_server_workers=2) as found:
        yield found


def error_of(predictor, data):
    with pytest.raises(ClientError) as caught:
        predictor.predict(data)
    return caught.value


def test_the_server_listens_on_loopback_and_is_described(shared):
    described = endpoints.describe(shared.endpoint_name)
    listening = [each.laddr for process in processes_of(shared.endpoint_name) for each in process.net_connections()]
    assert {f"http://{address.ip}:{address.port}" for address in listening} == {shared.url}
    assert shared.url.startswith("http://127.0.0.1:") and send(shared, path="/ping")[0] == 200
    assert (described["status"], described["url"]) == ("running", shared.url)
    assert Path(described["log"]).read_text().count("loading") >= 2
    client = shared.sagemaker_session.sagemaker_client
    assert client.describe_endpoint(EndpointName=shared.endpoint_name)["EndpointStatus"] == "InService"


def test_a_worker_has_the_model_the_variables_and_our_packages(shared):
    assert shared.predict("open(model + '/w/a.txt').read()") == "7"
    assert shared.predict("os.environ['tensors_output']") == "$HOME `a b`"
    assert shared.predict("[sagemaker.__name__, smdebug.__name__]") == [sagemaker.__name__, "stepscope.compat.smdebug"]
    assert shared.predict("sagemaker.Session().default_bucket()") == shared.sagemaker_session.default_bucket()
    assert not any(b"`a b`" in file.read_bytes() for file in Path(os.environ["STEPSCOPE_HOME"]).glob("endpoints/*/*.*"))


@pytest.mark.parametrize(
    ("headers", "seen"),
    [
        ({"Content-Type": "text/csv", "Accept": "*/*"}, ["str", 3, "text/csv", "application/json"]),
        ({"Content-Type": "image/png", "Accept": "text/x"}, ["bytes", 3, "image/png", "text/x"]),
        ({}, ["bytes", 3, "application/octet-stream", "application/json"]),
    ],
)
def test_text_reaches_a_handler_as_a_string_and_a_list_comes_back_as_json(shared, headers, seen):
    status, body, answered = send(shared, b"1,2", headers)
    assert (status, json.loads(body), answered["content-type"]) == (200, seen, seen[3])


def test_a_handler_can_use_its_context(shared):
    assert shared.predict("context.system_properties['model_dir'] == model")
    header = "context.get_request_header(0, 'X-Amzn-SageMaker-Custom-Attributes')"
    assert shared.predict(header, custom_attributes="a=1") == "a=1"
    order = "(context.set_response_status(202), context.set_response_header(0, 'X-A', 1), (b'ok', 'text/x'))[2]"
    status, body, headers = send(shared, json.dumps(order), {"Content-Type": "application/json"})
    assert (status, body, headers["x-a"], headers["content-type"]) == (202, b"ok", "1", "text/x")


def test_two_workers_answer_at_once(shared, tmp_path):
    with ThreadPoolExecutor() as threads:
        assert len(set(threads.map(shared.predict, [f"meet({str(tmp_path)!r})"] * 2))) == 2


@pytest.mark.parametrize(
    ("order", "told"),
    [
        ("fail()", ["answered 500: KeyError: 'no such label'", 'inference.py", line 10, in fail']),
        ("BaseInferenceToolkitError().throw()", ["answered 422: too blurred"]),
        ("sys.exit(3)", ["SystemExit: 3"]),
        ("{1}", ["JSON cannot hold a set"]),
        ("(1, 2, 3)", ["(body, content_type)"]),
        ("('', 'a\\r\\nX-B: c')", ["cannot be a header"]),
        ("os._exit(3)", ["answered 500: the worker exited with code 3"]),
        ("ctypes.string_at(0)", ["answered 500: the worker was killed by SIGSEGV"]),
    ],
)
def test_the_server_goes_on_after_a_handler_has_failed(shared, order, told):
    error = error_of(shared, order)
    assert error.response["Error"]["Code"] == "ModelError" and all(part in str(error) for part in told), error
    assert "worker.py" not in str(error)
    assert [shared.predict("1 + 1") for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize(
    ("headers", "status"),
    [({"Host": "pages.example"}, 400), ({"Origin": "https://pages.example"}, 403), ({"Host": "localhost:9"}, 200)],
)
def test_a_web_page_cannot_call_the_endpoint(shared, headers, status):
    assert send(shared, b"1", headers)[0] == status


@pytest.mark.parametrize(
    ("header", "start"),
    [
        (("Content-Length", str(10**12)), b""),
        (("Transfer-Encoding", "chunked"), b"%x\r\n%s\r\n" % (LARGEST + 1, bytes(LARGEST + 1))),
    ],
    ids=["declared", "chunked"],
)
def test_a_body_past_the_limit_is_refused_before_it_has_ended(shared, header, start):
    with connection_to(shared) as connection:
        connection.putrequest("POST", "/invocations")
        connection.putheader(*header)
        connection.endheaders(start)
        response = connection.getresponse()
        assert response.status == 413 and b"100,000 bytes" in response.read()


def test_the_predictor_tells_of_the_limit(shared):
    assert send(shared, bytes(LARGEST))[0] == 200
    assert error_of(shared, "1" * 20_000_000).response["OriginalStatusCode"] == 413


def test_the_predictor_ignores_proxies(shared, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert shared.predict("3") == 3


def test_a_name_in_use_is_refused(shared):
    with pytest.raises(ValueError, match="exists already"):
        PyTorchModel(archive("m.tar.gz", {})).deploy(endpoint_name=shared.endpoint_name)
    assert shared.predict("3") == 3


def test_a_request_that_hangs_is_ended_and_its_stack_is_logged(tmp_path):
    with puppet(tmp_path, env={"SAGEMAKER_MODEL_SERVER_TIMEOUT": "1"}) as predictor:
        child = psutil.Process(predictor.predict("subprocess.Popen(['sleep', '600']).pid"))
        assert "answered 504" in str(error_of(predictor, "time.sleep(600)"))
        assert predictor.predict("3") == 3
        assert "in transform_fn" in Path(endpoints.describe(predictor.endpoint_name)["log"]).read_text()
        wait_until(lambda: has_ended(child))


def test_an_endpoint_fails_if_its_model_no_longer_loads(tmp_path):
    with puppet(tmp_path) as predictor:
        processes = processes_of(predictor.endpoint_name)
        error_of(predictor, "[open(__file__, 'w').write('import absent'), os._exit(1)]")
        wait_until(lambda: all(map(has_ended, processes)))
        assert "No module named 'absent'" in str(error_of(predictor, "3"))


def test_an_endpoint_outlives_its_caller_and_leaves_nothing_when_deleted():
    program = f"""
        import os, stepscope
        stepscope.compat.install()
        from sagemaker.pytorch import PyTorchModel
        PyTorchModel({archive("m.tar.gz", {"code/inference.py": PUPPET})!r}).deploy(endpoint_name="left", wait=False)
        os.killpg(0, 9)
    """
    assert python(write("deploy.py", program), start_new_session=True).returncode == -9
    predictor = sagemaker.Predictor("left", **AS_JSON)
    try:
        predictor.predict("subprocess.Popen(['sleep', '600'], start_new_session=True).pid")
        processes, folder = processes_of("left"), Path(endpoints.describe("left")["log"]).parent
        assert predictor.url in stepscope("ls", "--jobs", "--json").stdout
    finally:
        predictor.delete_endpoint()
    assert all(map(has_ended, processes)) and not folder.exists() and "left" not in endpoints.names()
    assert "there is no endpoint 'left'" in str(error_of(predictor, "3"))
    with pytest.raises(StepscopeError, match="there is no endpoint"):
        endpoints.delete("left")


def test_a_killed_front_takes_even_a_busy_worker_along_and_frees_its_name(tmp_path):
    with puppet(tmp_path) as predictor, ThreadPoolExecutor() as threads:
        name = predictor.endpoint_name
        predictor.predict("subprocess.Popen(['sleep', '600']).pid")
        busy = threads.submit(error_of, predictor, f"[open({str(tmp_path / 'busy')!r}, 'w'), 10 ** 10 ** 9]")
        wait_until(Path("busy").exists)
        processes = processes_of(name)
        processes[0].kill()
        wait_until(lambda: all(map(has_ended, processes)))
        assert "did not answer" in str(busy.result()) and "was killed" in str(error_of(predictor, "3"))
        assert endpoints.describe(name)["status"] == "failed" and predictor.url is None
        PyTorchModel("puppet.tar.gz").deploy(endpoint_name=name)
        assert predictor.predict("3") == 3


def test_after_a_reboot_an_endpoint_has_failed_though_its_pid_is_in_use(shared):
    folder = Path(endpoints.describe(shared.endpoint_name)["log"]).parent
    stored = json.loads((folder / "endpoint.json").read_text())
    stored["process"] |= {"pid_space": "an-earlier-boot/1", "heartbeat": psutil.boot_time() - 5}
    write(folder.with_name("old") / "endpoint.json", json.dumps(stored))
    assert "restarted" in str(error_of(sagemaker.Predictor("old"), b"3"))
    assert stepscope("stop", "old").returncode == 0 and "old" not in endpoints.names()
    assert shared.predict("3") == 3


@pytest.mark.parametrize(
    ("model", "deploy", "told"),
    [
        ({"model_data": "absent.tar.gz"}, {}, "absent.tar.gz does not exist"),
        ({"model_data": "serve.py"}, {}, "no whole tar archive"),
        ({"model_data": "leaving.tar.gz"}, {}, "would lie outside"),
        ({"model_data": None}, {}, "model_data is None"),
        ({"entry_point": "serv.py"}, {}, "no entry point serv.py. Did you mean serve.py"),
        ({"entry_point": "../serve.py", "source_dir": "."}, {}, "lies outside"),
        ({"model_data": "packed.tar.gz", "env": {"SAGEMAKER_PROGRAM": "../a.py"}}, {}, "no entry point ../a.py"),
        ({"python": "/absent/python"}, {}, "not an executable"),
        ({"model_server_workers": 0}, {}, "model_server_workers is 0"),
        ({"env": {"TS_MAX_REQUEST_SIZE": "big"}}, {}, "TS_MAX_REQUEST_SIZE is 'big'"),
        ({"env": {"A=B": "c"}}, {}, "cannot be a variable"),
        ({}, {"endpoint_name": "../up"}, "cannot name an endpoint"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_left(model, deploy, told):
    write("serve.py", "")
    archive("leaving.tar.gz", {"../../left": "x"})
    archive("packed.tar.gz", {"a.py": "", "code/b.py": ""})
    before = set(Path(os.environ["STEPSCOPE_HOME"]).glob("endpoints/*"))
    with pytest.raises(ValueError, match=told):
        PyTorchModel(**{"model_data": archive("m.tar.gz", {"a": "b"}), **model}).deploy(**deploy)
    assert set(Path(os.environ["STEPSCOPE_HOME"]).glob("endpoints/*")) == before


def test_a_model_that_loads_for_too_long_fails_in_deploy():
    model = PyTorchModel(archive("m.tar.gz", {"code/inference.py": "import time; time.sleep(600)"}))
    with pytest.raises(ValueError, match="while it loaded the model, the worker did not answer within 1 s"):
        model.deploy(container_startup_health_check_timeout=1)
    endpoints.delete(model.endpoint_name)


@pytest.mark.parametrize(
    ("members", "told"),
    [
        ({"code/inference.py": "def model_fn(d):\n  open(d + '/w.pt')"}, "(?s)FileNotFoundError.*line 2, in model_fn"),
        ({"code/inference.py": "import os; os.abort()"}, "(?s)killed by SIGABRT.*inference.py"),
        ({"code/inference.py": "transform_fn = output_fn = print"}, "both transform_fn and output_fn"),
        ({"code/inference.py": "def input_fn(body): ..."}, r"must take \(body, content_type\)"),
        ({"a.pt": "", "b.pth": ""}, "found a.pt, b.pth"),
    ],
)
def test_a_model_that_does_not_load_fails_in_deploy(members, told):
    with pytest.raises(ValueError, match=told):
        PyTorchModel(archive("m.tar.gz", members)).deploy(endpoint_name="broken")
    described = endpoints.describe("broken")
    endpoints.delete("broken")
    assert described["status"] == "failed" and described["failure"]


def test_handlers_run_under_python_3_9_with_their_own_requirements(tmp_path, capsys):
    write("src/requirements.txt", "--no-index\n./tiny-1-py3-none-any.whl")
    with zipfile.ZipFile("src/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "FACTOR = 3")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    write("src/state.py", "OFFSET = 100")
    script = """
        import io, sys, numpy, sagemaker, smdebug, state, tiny
        sagemaker.Session().default_bucket()

        def model_fn(model_dir, context=None):
            return [context.system_properties["batch_size"]]

        def model_warmup_fn(model_dir, model):
            model.append(sys.version_info.minor)

        def input_fn(body, content_type, ctx):
            return numpy.load(io.BytesIO(body))

        def predict_fn(data, model, offset=state.OFFSET):
            return [*data * tiny.FACTOR + offset, *model]
    """
    write("src/serve.py", script)
    model_data = archive("m.tar.gz", {"code/serve.py": "raise SystemExit"})
    capture = {"data_capture_config": DataCaptureConfig(enable_capture=True)}
    with deployed(model_data, capture, entry_point="serve.py", source_dir="src", python=old_python()) as predictor:
        assert predictor.predict(np.arange(2)).tolist() == [100, 103, 1, 9]
    (notice,) = capsys.readouterr().err.splitlines()
    assert "no effect: instance_type='ml.m5.xlarge', data_capture_config=" in notice
    assert not list(Path(old_python()).parents[1].glob("lib/*/site-packages/tiny*"))


def saved(save, value):
    save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_the_default_handlers_serve_torchscript(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout())
    model_data = archive("m.tar.gz", {"net.pth": saved(torch.jit.save, torch.jit.script(model))})
    rows = np.float32([[1, 2], [3, 4]])
    expected = model.eval()(torch.from_numpy(rows)).detach().numpy()
    with deployed(model_data) as predictor:
        np.testing.assert_array_equal(predictor.predict(rows), expected)
        for pair in (AS_JSON.values(), (CSVSerializer(), CSVDeserializer())):
            found = PyTorchPredictor(predictor.endpoint_name, None, *pair).predict([[1, 2], [3, 4]])
            np.testing.assert_array_equal(np.float32(found), expected)
        npy = {"Content-Type": "application/x-npy"}
        objects = saved(lambda array, file: np.save(file, array), np.array([Trap()]))
        assert b"never unpickled" in send(predictor, objects, npy)[1]
        assert b"no whole .npy" in send(predictor, pickle.dumps(Trap()), npy)[1]
        assert not Path("unpickled").exists()
        assert send(predictor, b"1", {"Content-Type": "image/png"})[0] == 415
        assert send(predictor, b"1,2", {"Content-Type": "text/csv", "Accept": "image/png"})[0] == 406
        several = {"Content-Type": "text/csv", "Accept": "image/png, text/csv;q=0.5"}
        assert send(predictor, b"1,2", several)[2]["content-type"] == "text/csv"


GRADIENT_HOOK = """
    import smdebug.pytorch as smd
    import torch

    class GradientHook(smd.Hook):
        def image_gradients(self, image):
            image.register_hook(self.backward_hook("image"))

        def forward_hook(self, module, inputs, outputs):
            name = self.module_maps[module]
            self._write_inputs(name, inputs)
            outputs.register_hook(self.backward_hook(name + "_output"))
            self._write_outputs(name, outputs)
            self.last_saved_step = self.step

    def load(model_dir):
        model = torch.nn.Sequential()
        model.add_module("fc", torch.nn.Linear(2, 3))
        model.load_state_dict(torch.load(model_dir + "/model/model.pt", map_location=lambda storage, _: storage))
        return model.eval().cpu()

    def watch(model, out_dir):
        every = smd.SaveConfig(mode_save_configs={smd.modes.PREDICT: smd.SaveConfigMode(save_interval=1)})
        hook = GradientHook(out_dir, save_config=every, include_regex=".*bias|.*Sequential_input|.*image|.*fc_output")
        hook.register_module(model)
        hook.set_mode(smd.modes.PREDICT)
        return hook

    def explain(model, hook, body):
        import io, numpy, os

        image = torch.from_numpy(numpy.load(io.BytesIO(body))).requires_grad_()
        hook.image_gradients(image)
        scores = model(image)
        if image.isnan().any():
            os._exit(1)
        scores.max().backward()
        return [scores.argmax().item()]
"""
INTO_THE_DEFAULT_BUCKET = """
    import sagemaker
    from gradient_hook import explain, load, watch

    def model_fn(model_dir):
        global hook
        model = load(model_dir)
        hook = watch(model, "s3://" + sagemaker.Session().default_bucket() + "/endpoint/tensors")
        return model

    def transform_fn(model, body, content_type, accept):
        return explain(model, hook, body), accept
"""
WHERE_A_VARIABLE_SAYS = """
    import os, types
    from gradient_hook import explain, load, watch

    def model_fn(model_dir: str) -> types.SimpleNamespace:
        model = load(model_dir)
        return types.SimpleNamespace(model=model, hook=watch(model, os.environ.get("tensors_output")))

    def transform_fn(both, body, content_type, accept):
        return explain(both.model, both.hook, body), accept
"""


def test_a_hook_records_each_request_across_crashes_workers_and_deployments():
    weight = torch.tensor([[1.0, 0.0], [0.0, 2.0], [-1.0, -1.0]])
    state = saved(torch.save, {"fc.weight": weight, "fc.bias": torch.zeros(3)})
    session, sent = sagemaker.Session(), {}
    model_data = session.upload_data(archive("model.tar.gz", {"model/model.pt": state}), key_prefix="signs")
    uri = f"s3://{session.default_bucket()}/endpoint/tensors"
    write("src/gradient_hook.py", GRADIENT_HOOK)
    write("src/first.py", INTO_THE_DEFAULT_BUCKET)
    write("src/second.py", WHERE_A_VARIABLE_SAYS)
    answers = {"deserializer": JSONDeserializer()}

    def ask(predictor, trial, step):
        sent[step] = image = np.float32([[step - 0.5, 1]])
        (best,) = predictor.predict(image)
        assert trial.steps(modes.PREDICT) == list(sent)
        np.testing.assert_array_equal(trial.tensor("gradient/image").value(step, modes.PREDICT)[0], weight[best])

    with deployed(model_data, answers, entry_point="first.py", source_dir="src") as predictor:
        trial = create_trial(uri)
        for step in (0, 1, 2):
            ask(predictor, trial, step)
        error_of(predictor, np.float32([[np.nan, 0]]))
        ask(predictor, trial, 4)
    assert create_trial(uri)._source.store.status().state == "finished"

    options = {"env": {"tensors_output": uri}, "model_server_workers": 2}
    with deployed(model_data, answers, entry_point="second.py", source_dir="src", **options) as predictor:
        trial = create_trial(uri)
        for step in (5, 6, 7, 8):
            ask(predictor, trial, step)
    trial = create_trial(uri)
    assert trial.workers() == ["worker_0", "worker_1"]
    np.testing.assert_equal(trial.tensor("Sequential_input_0").values(modes.PREDICT), sent)


def test_an_endpoint_leaves_the_run_of_a_training_alone(tmp_path):
    hook = f"from smdebug.core.hook import BaseHook\nBaseHook({str(tmp_path / 'run')!r})"
    assert python("-c", f"import stepscope; stepscope.compat.install()\n{hook}").returncode == 0
    with pytest.raises(ValueError, match="holds a run that no endpoint recorded"):
        PyTorchModel(archive("m.tar.gz", {"code/inference.py": hook})).deploy(endpoint_name="intruder")
    endpoints.delete("intruder")


def test_describing_endpoints_loads_no_large_package():
    done = python("-c", "import sys, stepscope.jobs.endpoints; print(*sys.modules)")
    assert "stepscope.jobs.endpoints" in done.stdout.split()
    assert not {"numpy", "psutil", "starlette", "uvicorn"} & set(done.stdout.split())
