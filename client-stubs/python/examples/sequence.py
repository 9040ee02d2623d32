"""A sequence on the stateful model `running_sum`. It is ended even if this process is killed."""

import tensorlease


def main() -> None:
    with tensorlease.connect(name="sequence") as client:
        model = client.model("running_sum")
        with model.sequence() as total:
            for number in (1, 2, 3):
                print("so far", total.infer({"INPUT0": [number]})["OUTPUT0"].item())
            print("in all", total.infer({"INPUT0": [4]}, end=True)["OUTPUT0"].item())


if __name__ == "__main__":
    main()
