"""System shared memory, compared with Triton's own answers, also when the daemon has to copy."""

import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput
from tritonclient.utils import serialize_byte_tensor
from tritonclient.utils import shared_memory as shm

from api.tensors import assert_same, encode, strings
from dropin.app import fails, message
from dropin.memory import MIB, PAGE, inline, room, shared
from dropin.transcript import compared

MODELS = ["simple", "ensemble", "moody", "slow", "detector", "identity_bytes", "classifier"]
ROW = np.arange(16, dtype=np.int32).reshape(1, 16)


@pytest.fixture
def routes():
    return ["grpc", "http", "copying"]


@compared
def test_tritonclients_own_helpers(app):
    app.client.unregister_system_shared_memory()
    app.client.unregister_cuda_shared_memory()
    handles = {}
    for name in "input_data", "output_data":
        key = app.files.name().key
        handles[name] = shm.create_shared_memory_region(name, key, 2 * ROW.nbytes)
        app.client.register_system_shared_memory(name, key, 2 * ROW.nbytes)
    shm.set_shared_memory_region(handles["input_data"], [3 * ROW, ROW])

    inputs = [shared(f"INPUT{n}", ROW, "input_data", n * ROW.nbytes) for n in (0, 1)]
    outputs = [room(f"OUTPUT{n}", "output_data", n * ROW.nbytes, ROW.nbytes) for n in (0, 1)]
    assert app.infer("simple", inputs, outputs).get_output("OUTPUT1").shape == [1, 16]
    results = shm.get_contents_as_numpy(handles["output_data"], np.int32, [2, 1, 16]).tolist()
    assert results == [(4 * ROW).tolist(), (2 * ROW).tolist()]
    assert app.names() == ["input_data", "output_data"]
    for handle in handles.values():
        shm.destroy_shared_memory_region(handle)


@compared
def test_strings_by_tritonclients_own_helpers(app):
    words = strings(b"", "é".encode(), b"\0\xff", b"x" * 300)
    key = app.files.name().key
    handle = shm.create_shared_memory_region("words", key, PAGE)
    shm.set_shared_memory_region(handle, [serialize_byte_tensor(words)])
    app.client.register_system_shared_memory("words", key, PAGE)
    inputs, outputs = [shared("INPUT0", words, "words")], [room("OUTPUT0", "words", 1024, 1024)]
    app.infer("identity_bytes", inputs, outputs)
    assert_same(shm.get_contents_as_numpy(handle, np.object_, [4], 1024), words)
    shm.destroy_shared_memory_region(handle)


@compared
def test_status_gives_back_what_was_registered(app):
    first, second = app.files.create(3 * PAGE), app.files.create()
    app.register('a "name" é/1', first, 100, offset=PAGE)
    app.client.register_system_shared_memory("no slash", second.key.lstrip("/"), PAGE)
    regions = app.client.get_system_shared_memory_status().regions
    assert (regions['a "name" é/1'].offset, regions['a "name" é/1'].byte_size) == (PAGE, 100)
    assert list(app.client.get_system_shared_memory_status("no slash").regions) == ["no slash"]
    assert not app.client.get_cuda_shared_memory_status().regions
    with fails("NOT_FOUND", "'nothing'"):
        app.client.get_system_shared_memory_status("nothing")
    with fails("NOT_FOUND", "'no slash' is registered as system"):
        app.client.get_cuda_shared_memory_status("no slash")


@compared
def test_unregistering(app):
    for name in "one", "two", "three":
        app.region(name)
    app.unregister("nothing")
    app.client.unregister_cuda_shared_memory("one")
    app.client.unregister_cuda_shared_memory()
    app.unregister("two")
    assert app.names() == ["one", "three"]
    with fails("NOT_FOUND", "'two'"):
        app.infer("echo", [shared("INPUT0", [1], "two")])
    app.assert_works(app.region("two"))
    app.unregister("one")
    assert app.names() == ["three", "two"]


@compared
def test_unregistering_all(app):
    for name in "one", "two":
        app.region(name)
    app.unregister()
    assert app.names() == []


@compared
def test_registrations_that_triton_refuses(app):
    taken = app.region("taken")
    register = app.client.register_system_shared_memory
    for file in taken.file, app.files.create():
        with fails("ALREADY_EXISTS", "'taken'"):
            register("taken", file.key, PAGE)
    with fails("INTERNAL", "Unable to open"):
        register("missing", app.files.name().key, PAGE)
    for size, offset in (PAGE + 1, 0), (PAGE, PAGE), (1, 2 * PAGE), (0, 0):
        with fails("INVALID_ARGUMENT", "'mine'"):
            register("mine", app.files.create().key, size, offset)
    assert app.names() == ["taken"]


@compared
def test_shared_and_inline_tensors_mix(app):
    region = app.region()
    for model, total in ("simple", 4 * ROW), ("ensemble", 6 * ROW):
        inputs = [region.put("INPUT0", 3 * ROW, offset=4), inline("INPUT1", ROW)]
        result = app.infer(model, inputs, [region.room("OUTPUT0", 128, 64)])
        assert region.holds(total, 128)
        assert result.get_response().raw_output_contents == [b""]

    inputs = [inline("INPUT0", 3 * ROW), region.put("INPUT1", ROW)]
    outputs = [region.room("OUTPUT0", 256, 1000), InferRequestedOutput("OUTPUT1")]
    assert_same(app.infer("simple", inputs, outputs).as_numpy("OUTPUT1"), 2 * ROW)
    assert region.holds(4 * ROW, 256)
    assert_same(app.infer("simple", inputs).as_numpy("OUTPUT0"), 4 * ROW)


@pytest.mark.parametrize("routes", [["http"]])
@compared
def test_shared_inputs_beside_typed_contents(app):
    region = app.region()
    typed = {"name": "INPUT1", "datatype": "INT32", "shape": [1, 16]}
    request = message("simple", [region.put("INPUT0", ROW)], [region.room("OUTPUT0", 64, 64)])
    request.inputs.add(**typed, contents={"int_contents": ROW.flat})
    app.stub.ModelInfer(request)
    assert region.holds(2 * ROW, 64)


@compared
def test_only_the_outputs_own_bytes_are_written(app):
    region = app.region()
    region.file.write(0, b"\xff" * PAGE)
    outputs = [region.room("OUTPUT0", 100, 1000), region.room("ODD", 2000, 4)]
    assert app.infer("moody", {"INPUT0": [2]}, outputs).get_output("ODD") is None
    assert region.file.read(0, PAGE) == b"\xff" * 100 + encode([2]) + b"\xff" * (PAGE - 104)


@compared
def test_outputs_of_unknown_size(app):
    region = app.region(size=MIB)
    for count in 1000, 0:
        result = app.infer("detector", {"COUNT": [count]}, [region.room("LABELS", 0, MIB)])
        assert result.get_output("LABELS").shape == [count]
    assert region.ints(0, 1000) == list(range(1000))
    with fails("INTERNAL", "(64 bytes) should be at least 4000 bytes"):
        app.infer("detector", {"COUNT": [1000]}, [region.room("LABELS", 0, 64)])


@compared
def test_a_tensor_may_end_where_its_region_does(app):
    region = app.register("small", app.files.create(), 20)
    app.infer("echo", {"INPUT0": [7]}, [region.room("OUTPUT0", 16, 4)])
    assert region.holds([7], 16)


@compared
def test_classification_of_a_shared_input(app):
    scores = app.region().put("INPUT0", np.array([0, 1, 3, 2], np.float32))
    result = app.infer("classifier", [scores], [InferRequestedOutput("OUTPUT0", class_count=1)])
    assert result.as_numpy("OUTPUT0").tolist() == [b"3.000000:2:cat"]


@compared
def test_an_output_may_take_its_inputs_place(app):
    region = app.region()
    inputs = [region.put("INPUT0", ROW), shared("INPUT1", ROW, region.name)]
    app.infer("simple", inputs, [region.room("OUTPUT0", 0, ROW.nbytes)])
    assert region.holds(2 * ROW)


@compared
def test_live_requests_may_overlap(app, triton):
    region = app.region()
    with triton.gate() as gate:
        first = app.hold(gate, "slow", **region.io(1))
        app.infer("slow", **region.io(2))
        assert region.holds_output(2)
    first.result()
    assert region.holds_output(1)


@compared
def test_a_file_may_be_unlinked_once_it_is_registered(app):
    region = app.region()
    request = region.io(5)
    with region.file.path.open("rb") as kept:
        region.file.path.unlink()
        app.infer("echo", **request)
        assert kept.read(80)[64:] == encode([5] * 4)


def with_parameters(tensor, **changes):
    """A good request to `echo`, with other parameters on its input or output. None removes one."""
    request = message("echo", [shared("INPUT0", [1], "data")], [room("OUTPUT0", "data", 64, 4)])
    given = getattr(request, tensor)[0].parameters
    for name, value in changes.items():
        given.pop(name, None)
        if value is not None:
            given[name].MergeFrom(type(given[name])(**value))
    return request


@pytest.mark.parametrize("tensor", ["inputs", "outputs"])
@compared
def test_shared_tensors_that_triton_refuses(app, tensor):
    app.region("data")
    for changes in (
        {"shared_memory_region": {"string_param": "nothing"}},
        {"shared_memory_region": {"int64_param": 1}},
        {"shared_memory_region": None},
        {"shared_memory_byte_size": None},
        {"shared_memory_byte_size": {"uint64_param": 4}},
        {"shared_memory_byte_size": {"int64_param": 3}},
        {"shared_memory_byte_size": {"int64_param": 0}, "shared_memory_offset": {"int64_param": 8}},
        {"shared_memory_byte_size": {"int64_param": PAGE + 1}},
        {"shared_memory_offset": {"string_param": "0"}},
        {"shared_memory_offset": {"int64_param": PAGE - 3}},
        {"shared_memory_offset": {"int64_param": PAGE}},
    ):
        with fails():
            app.stub.ModelInfer(with_parameters(tensor, **changes))


@compared
def test_other_shared_requests_that_triton_refuses(app):
    region = app.region("data")
    with_contents = with_parameters("inputs")
    with_contents.inputs[0].contents.int_contents.append(1)
    for request in (
        with_contents,
        with_parameters("inputs", shared_memory_byte_size={"int64_param": 8}),
        with_parameters("outputs", classification={"int64_param": 1}),
        message("nothing", [shared("INPUT0", [1], "data")]),
        message("echo", {"INPUT0": [1]}, [region.room("NOTHING", 0, 4)]),
        message("identity_bytes", [shared("INPUT0", strings(b""), "data", byte_size=8)]),
        message("identity_bytes", [shared("INPUT0", strings(b"", b""), "data", byte_size=4)]),
    ):
        with fails():
            app.stub.ModelInfer(request)
    app.assert_works(region)
