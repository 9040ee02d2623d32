"""A WSGI application that connects, and infers, when it is imported."""

import os

import tensorlease

client = tensorlease.connect(name="web")
identity, slow = client.model("identity_int32"), client.model("slow")
identity.infer({"INPUT0": [0] * 5000})


def application(environ, start_response):
    number = int(environ["PATH_INFO"][1:])
    if gate := environ["QUERY_STRING"]:
        results = [slow.infer({"INPUT0": [number] * 4}, parameters={"gate": gate})]
    else:
        inputs = {"INPUT0": [number] * 5000}
        with identity.lease(shapes={"INPUT0": [5000]}) as io:
            results = [identity.infer(inputs), io.submit(inputs).result()]
    answers = {int(value) for result in results for value in result["OUTPUT0"]}
    start_response("200 OK", [])
    return [f"{os.getpid()} {' '.join(map(str, answers))}".encode()]
