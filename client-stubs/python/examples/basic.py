"""Runs the add/sub model `simple`, first on ordinary arrays and then in a lease."""

import numpy as np

import tensorlease


def main() -> None:
    numbers = np.arange(16, dtype=np.int32).reshape(1, 16)

    with tensorlease.connect(wait=10) as client:
        model = client.model("simple")

        result = model.infer({"INPUT0": numbers, "INPUT1": np.ones_like(numbers)})
        print("sum", result["OUTPUT0"][0].tolist())

        with model.lease() as io:
            io["INPUT0"][:] = numbers
            io["INPUT1"][:] = 1
            print("difference", io.infer(timeout=10)["OUTPUT1"][0].tolist())


if __name__ == "__main__":
    main()
