"""A multiprocessing pool, by the start method given, that infers and that fills a lease."""

import functools
import multiprocessing
import sys

import tensorlease


@functools.cache
def identity():
    return tensorlease.connect().model("identity_int32")


def infer(number):
    return identity().infer({"INPUT0": [number] * 5000})


def decode(handle, row):
    tensorlease.attach(handle)[row * 10 : row * 10 + 10] = row


if __name__ == "__main__":
    io = identity().lease(shapes={"INPUT0": [40]})
    with multiprocessing.get_context(sys.argv[1]).Pool(2, maxtasksperchild=4) as pool:
        print([int(result["OUTPUT0"][-1]) for result in pool.map(infer, range(6), 1)])
        pool.starmap(decode, [(io.handle("INPUT0"), row) for row in range(4)])
    print(io.infer()["OUTPUT0"][::10].tolist())
