"""A Python contender as a program like the other languages', so that it can use another client."""

import contextlib
import functools
import sys

from bench.by_hand import Port
from bench.contenders import Contender, kept_region, kept_region_on_stream, lease_infer, model_infer
from bench.turns import turns_of
from bench.workloads import probe


def main(word: str, socket: str, *_triton: str) -> None:
    port = Port("gRPC", f"unix://{socket}")
    contenders: dict[str, Contender] = {
        "lease": functools.partial(lease_infer, socket),
        "arrays": functools.partial(model_infer, socket),
        "tritonclient": functools.partial(kept_region, port),
        "stream": functools.partial(kept_region_on_stream, port),
    }
    last_size = None
    with contextlib.ExitStack() as kept:
        for line in sys.stdin:
            size, microseconds = map(int, line.split())
            if size != last_size:
                kept.close()
                turn = kept.enter_context(turns_of(word, contenders[word], probe(size)))
                last_size = size
            print(*(round(1000 * time) for time in turn(microseconds / 1e6)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
