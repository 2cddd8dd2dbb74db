import json
import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import fusedflow as ff

CASES = json.loads((Path(__file__).parent / "device_specs.json").read_text())["cases"]
CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(map(str, list(case.values())[:2])))
def test_cases_recorded_from_tensorflow(case):
    parse = ff.DeviceSpec.from_string
    if case.get("error"):
        with pytest.raises(ValueError, match="cannot read"):
            parse(case["input"])
        with pytest.raises(ValueError, match="cannot read"), ff.device(case["input"]):
            pass
    elif case["op"] == "parse":
        spec = parse(case["input"])
        assert ({name: getattr(spec, name) for name in case["fields"]}, spec.to_string()) == (
            case["fields"],
            case["string"],
        )
    elif case["op"] == "merge":
        assert parse(case["outer"]).make_merged_spec(parse(case["inner"])).to_string() == case["string"]
    else:
        with ff.Graph().as_default(), ExitStack() as scopes:
            for name in case["stack"]:
                scopes.enter_context(ff.device(name))
            assert ff.constant(1).device == ff.Variable(1).device == case["string"]


def test_a_spec_is_an_immutable_value():
    spec = ff.DeviceSpec(job="ps", task="3", device_index=1)
    assert (spec.task, spec.to_string()) == (3, "/job:ps/task:3")
    assert {spec: 1}[ff.DeviceSpec("ps", None, 3, None, 1)] == 1
    assert spec != spec.to_string()
    assert spec.replace(device_type="gpu").to_string() == "/job:ps/task:3/device:GPU:1"
    assert spec.parse_from_string("/cpu:0") == ff.DeviceSpec(device_type="CPU", device_index=0)
    with pytest.raises(AttributeError):
        spec.job = "other"
    with pytest.raises(TypeError, match="string or a DeviceSpec"), ff.device(lambda op: "/cpu:0"):
        pass


def graph_on(device):
    with ff.Graph().as_default() as graph:
        x = ff.constant(1.0, name="x")
        with ff.device(device):
            ff.add(ff.add(x, 1), 1, name="y")
    return graph


@pytest.mark.parametrize("device", ["/job:localhost", "/device:cpu:0", "CPU", CPU, ff.DeviceSpec(task=0)], ids=str)
def test_present_devices_run(device):
    assert ff.list_devices() == [CPU] == ff.Session().list_devices()
    assert ff.Session(graph=graph_on(device)).run("y:0") == 3


@pytest.mark.parametrize("device", ["/gpu:0", "/cpu:1", "/device:FOO:0", "/job:worker", "/task:1"])
def test_absent_devices(device):
    if device == "/gpu:0":
        pytest.importorskip("cupy", reason="without the extra `cuda`, the error names that")
    strict = ff.Session(graph=graph_on(device))
    assert strict.run("x:0") == 1
    with pytest.raises(
        ff.errors.InvalidArgumentError, match=f"the op 'Add' asks for .* present are: {CPU}.*\n.*test_devices"
    ):
        strict.run("y:0")
    with pytest.raises(ff.errors.InvalidArgumentError, match=CPU):
        ff.function(np.sin, device=device)(np.ones(2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        soft = ff.Session(graph=strict.graph, allow_soft_placement=True)
        assert (soft.run("y:0"), soft.run(["y:0"])) == (3, [3])
    assert len(caught) == device.startswith(("/job", "/task"))


def test_eager_code_and_functions_place_softly():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for device in ("/gpu:0", "/job:worker", "/job:worker/task:1"):
            with ff.device(device):
                assert (ff.constant(1) + 1).device == CPU
                assert ff.function(np.negative)(np.int8(1)) == -1
    assert len(caught) == 1


def test_a_functions_device_goes_to_its_op():
    with ff.Graph().as_default():
        assert ff.function(np.sin, device="CPU:0")(ff.constant(1.0)).device == "/device:CPU:0"


def test_logging_placement(capsys):
    session = ff.Session(graph=graph_on("/gpu:0"), allow_soft_placement=True, log_device_placement=True)
    session.run("Add:0")
    session.run("y:0")
    assert capsys.readouterr().out.splitlines() == [f"x: (Const): {CPU}", f"Add: (Add): {CPU}", f"y: (Add): {CPU}"]
