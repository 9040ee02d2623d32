"""Programs that print all that they are told. Arguments: a scenario, and Triton's two addresses."""

import contextlib
import copy
import os
import pickle
import sys

import numpy as np

from accel.app import KINDS, MIB, App, describe, digest

ROW = np.arange(16, dtype=np.int32).reshape(1, 16)
KEY = f"/accel-test-{os.getpid()}"


def noise(shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).random(shape) * 100).astype(dtype)


def number(value):
    return np.array([value], np.int32)


def inline(app):
    for dtype in ("bool", "uint8", "int16", "int64", "float16", "float32", "float64"):
        model = f"identity_{dtype.replace('float', 'fp')}"
        for size in (0, 5, 300_000, 300_000, 7):
            yield app.attempt("infer", model, app.inputs(INPUT0=noise(size, dtype, size)))
    strings = np.array([b"", b"\0\xff", "é".encode(), bytes(2 * MIB)], object)
    for _ in range(2):
        yield app.attempt("infer", "identity_bytes", app.inputs(INPUT0=strings))
    images = noise((2, 500, 400, 3), np.uint8)
    for view in (images, images[:, ::-2], np.asfortranarray(images), np.ma.masked_less(images, 50)):
        yield app.attempt("infer", "image_sum", app.inputs(IMAGES=view))
    for names in ((), ("OUTPUT1", "OUTPUT0"), ("OUTPUT1",)):
        for model in ("simple", "ensemble"):
            inputs = app.inputs(INPUT0=ROW, INPUT1=ROW * 3)
            yield app.attempt("infer", model, inputs, outputs=app.outputs(*names), request_id="é 1")
    for version in ("", "1", "2"):
        yield app.attempt("infer", "versions", app.inputs(INPUT0=number(3)), version)
    for value in (1, 2):
        yield app.attempt("infer", "moody", app.inputs(INPUT0=number(value)))
    classes = app.outputs("OUTPUT0", class_count=2)
    yield app.attempt("infer", "classifier", app.inputs(INPUT0=noise(4)), outputs=classes)
    large = app.inputs(INPUT0=noise(100_000, np.int32))
    parameters = {"flag": True, "count": -3, "text": "é"}
    yield app.attempt("infer", "echo", large, priority=2, timeout=60_000_000, parameters=parameters)
    yield app.attempt("infer", "echo", large, headers={"x-camera": "lobby"})


def ownership(app):
    """What a program does to its arrays, before a request and after it, reaches no other."""
    source, kept = np.empty((600, 600), np.float32), []
    for value in range(6):
        source[:] = value
        inputs = app.inputs(INPUT0=source)
        source[:] = -1
        twins = copy.deepcopy(inputs), pickle.loads(pickle.dumps(inputs))
        for each in (inputs, inputs, *twins):
            result = app.call("infer", "declared", each)
            kept.append(result.as_numpy("OUTPUT0"))
    yield [(each.min(), each.max()) for each in kept]
    with contextlib.suppress(ValueError):
        kept[-1][:] = 99
    # gRPC's results cannot be pickled.
    twin = pickle.loads(pickle.dumps(result)) if app.is_http else copy.deepcopy(result)
    yield digest(kept[-1]), describe(result), describe(twin)
    if app.is_http:
        body, length = app.client.generate_request_body(app.inputs(INPUT0=source))
        yield digest(np.frombuffer(body, np.uint8)), length
    many = [app.inputs(INPUT0=np.full(20_000, value % 256, np.uint8)) for value in range(300)]
    yield [app.call("infer", "identity_uint8", each).as_numpy("OUTPUT0")[-1] for each in many[::20]]


def errors(app):
    large = noise((300, 300))
    yield app.attempt("infer", "absent", app.inputs(INPUT0=large))
    yield app.attempt("infer", "matrix", app.inputs(INPUT0=large), "7")
    yield app.attempt("infer", "matrix", app.inputs(WRONG=large), request_id="mine")
    yield app.attempt("infer", "matrix", app.inputs(INPUT0=large.ravel()))
    yield app.attempt("infer", "matrix", app.inputs(INPUT0=large.astype(np.int32)))
    yield app.attempt("infer", "matrix", app.inputs(INPUT0=large), outputs=app.outputs("WRONG"))
    yield app.attempt("infer", "matrix", [])
    yield app.attempt("infer", "matrix", app.inputs(INPUT0=large), parameters={"priority": 1})
    yield app.attempt("infer", "matrix", [app.triton.InferInput("INPUT0", [2, 2], "FP32")])
    reshaped = app.inputs(INPUT0=large)
    reshaped[0].set_shape([300, 200])
    yield app.attempt("infer", "matrix", reshaped)
    yield app.attempt("infer", "repeat", app.inputs(COUNT=number(1)))
    yield app.attempt("infer", "running_sums", app.inputs(INPUT0=number(1)))
    yield app.attempt("infer", "moody", app.inputs(INPUT0=number(-1)))
    for code in ("INTERNAL", "INVALID_ARG", "NOT_FOUND", "UNAVAILABLE", "UNSUPPORTED", "UNKNOWN"):
        parameters = {"fail": 'it said "no", é', "fail_code": code}
        yield app.attempt("infer", "matrix", app.inputs(INPUT0=large), parameters=parameters)
    for datatype, shape in (("INT32", [300, 300]), ("FP32", [300, 301])):
        try:
            app.triton.InferInput("INPUT0", shape, datatype).set_data_from_numpy(large)
        except Exception as error:
            yield describe(error)
    # A model that outgrows its declaration, after it has kept to it.
    for rows in (600, 600, 600, 900):
        yield app.attempt("infer", "declared", app.inputs(INPUT0=noise((rows, 600))))


def regions(app):
    def status(*name):
        told = app.attempt("get_system_shared_memory_status", *name)
        if not name:  # Triton alone lists those of other processes too.
            listed = told if app.is_http else told.get("regions", {}).values()
            told = [each for each in listed if each["key"] == KEY]
        return repr(told).replace(KEY, "KEY")

    app.make_region("io", KEY, 256)
    yield app.add_in_region("io", 40, 2), status(), status("io"), status("absent")
    yield app.attempt("infer", "simple", **app.request_in("io", "io"))
    request = {"model_name": "simple", **app.request_in("io", "io")}
    yield from map(describe, app.at_once([request]))
    if not app.is_http:
        yield from map(describe, app.stream([request] * 3))
    second = app.connect()
    yield app.add_in_region("io", 7, 5, client=second)
    app.call("close", client=second)
    mixed = app.request_in("io", "io")
    mixed["inputs"][1].set_data_from_numpy(ROW)
    mixed["outputs"][0].unset_shared_memory()
    yield app.attempt("infer", "simple", **mixed), digest(app.files["io"])
    yield app.attempt("register_system_shared_memory", "io", KEY, 256)
    yield app.attempt("register_system_shared_memory", "other", "/accel-test-absent", 256)
    yield app.attempt("infer", "simple", **app.request_in("io", "absent"))
    yield app.attempt("infer", "simple", **app.request_in("io", "io", offset=512))
    short = app.request_in("io", "io")
    short["outputs"][0].set_shared_memory("io", 8, 128)
    yield app.attempt("infer", "simple", **short)
    yield app.attempt("get_cuda_shared_memory_status", "io")
    unregister(app, "io")
    yield status(), app.attempt("infer", "simple", **app.request_in("io", "io"))


def detector(app):
    """Frames through kept regions, with an output whose size varies."""
    app.make_region("boxes", KEY, 4 * MIB)
    for count in (3, 200_000, 0, 200_000, 1000):
        boxes, labels = app.outputs("BOXES", "LABELS")
        boxes.set_shared_memory("boxes", 4 * MIB)
        inputs = app.inputs(COUNT=number(count))
        yield app.attempt("infer", "detector", inputs, outputs=[boxes, labels])
        yield digest(app.files["boxes"][: 16 * count])
    unregister(app, "")


def unregister(app, name):
    """Triton alone may still hold a region just after its reply."""
    while app.attempt("unregister_system_shared_memory", name) is not None:
        pass


def sequences(app):
    for first, second in ((1, 2**40), ("one", "two é")):
        yield app.step(first, 1, start=True), app.step(second, 100, start=True)
        yield [(app.step(first, 2), app.step(second, 200)) for _ in range(3)]
        yield app.step(first, 3, end=True), app.step(second, 300, end=True)
        inputs = app.inputs(INPUT0=number(1))
        yield app.attempt("infer", "running_sums", inputs, sequence_id=first)
        flags = {"sequence_start": True, "sequence_end": True}
        yield app.attempt("infer", "running_sums", inputs, sequence_id=first, **flags)
    yield app.step(77, 1, True, True, "adds_id"), app.step("55", 1, True, True, "adds_text_id")


def concurrent(app):
    def request(model, id, **arrays):
        return {"model_name": model, "inputs": app.inputs(**arrays), "request_id": id}

    def requests():
        good = [request("declared", str(n), INPUT0=noise((600, 600), seed=n)) for n in range(6)]
        bad = [request("absent", "a", INPUT0=ROW), request("moody", "", INPUT0=number(-1))]
        return [*good[:3], *bad, *good[3:], request("moody", "", INPUT0=number(1))]

    for _ in range(2):
        yield from map(describe, app.at_once(requests()))
    if app.is_http:
        return
    yield from map(describe, app.stream(requests(), headers={"x-camera": "lobby"}))
    steps = [
        request("running_sums", "", INPUT0=number(n))
        | {"sequence_id": 9, "sequence_start": n == 0, "sequence_end": n == 19}
        for n in range(20)
    ]
    yield from map(describe, app.stream(steps))
    final = {"enable_empty_final_response": True} if app.kind == "grpc" else {}
    for extra in ({}, {"FAIL_AT": number(2)}):
        parts = request("repeat", "parts", COUNT=number(80), **extra) | final
        yield from map(describe, app.stream([parts]))
    yield app.stream([])


def cuda(app):
    from dropin.cuda_app import helpers

    shm = helpers()
    handles = {name: shm.create_shared_memory_region(name, 128, 0) for name in ("in", "out")}
    for name, handle in handles.items():
        yield app.attempt("register_cuda_shared_memory", name, shm.get_raw_handle(handle), 0, 128)
    yield app.attempt("get_cuda_shared_memory_status")
    yield app.attempt("get_system_shared_memory_status", "in")
    for factor in (3, 5):
        shm.set_shared_memory_region(handles["in"], [ROW * factor, ROW])
        yield app.attempt("infer", "simple", **app.request_in("in", "out", offset=0))
        answers = shm.get_contents_as_numpy(handles["out"], np.int32, [2, 16])
        assert answers[:, 1].tolist() == [factor + 1, factor - 1]
    while app.attempt("unregister_cuda_shared_memory") is not None:
        pass
    yield app.attempt("get_cuda_shared_memory_status")
    for handle in handles.values():
        shm.destroy_shared_memory_region(handle)


def main(scenario, http_address, grpc_address):
    for kind in KINDS:
        options = {"concurrency": 16} if kind == "http" else {}
        address = http_address if kind.startswith("http") else grpc_address
        try:
            with contextlib.closing(App(kind, address, **options)) as app:
                for position, told in enumerate(globals()[scenario](app)):
                    print(kind, position, told)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"/dev/shm{KEY}")


if __name__ == "__main__":
    main(*sys.argv[1:])
