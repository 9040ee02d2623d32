"""Sends steps of sequence 77 with tritonclient: for each line "VALUE [end]", prints the answer."""

import sys

import numpy as np
import tritonclient.grpc as triton


def main(address, model):
    with triton.InferenceServerClient(address) as client:
        for line in sys.stdin:
            value, *flags = line.split()
            tensor = triton.InferInput("INPUT0", [1], "INT32")
            tensor.set_data_from_numpy(np.array([int(value)], np.int32))
            try:
                result = client.infer(model, [tensor], sequence_id=77, sequence_end="end" in flags)
                print(result.as_numpy("OUTPUT0").item(), flush=True)
            except triton.InferenceServerException as error:
                print(error, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
