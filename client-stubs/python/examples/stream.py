"""Streams from the decoupled model `repeat`: one to its end, and one that is stopped early."""

import tensorlease

ENDLESS = -1


def main() -> None:
    with tensorlease.connect(name="stream") as client:
        model = client.model("repeat")

        for part in model.stream({"COUNT": [3]}):
            print("part", part["INDEX"].item())

        with model.stream({"COUNT": [ENDLESS]}) as parts:
            for part in parts:
                if part["INDEX"].item() == 2:
                    break
        print("stopped at", part["INDEX"].item())


if __name__ == "__main__":
    main()
