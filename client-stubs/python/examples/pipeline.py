"""Two models in a row: `box_sums` reads the boxes where `detector` wrote them, with no copy."""

import tensorlease

MOST_BOXES = 1000


def main() -> None:
    with tensorlease.connect(name="pipeline") as client:
        detector, classifier = client.model("detector"), client.model("box_sums")

        # With a bound, an output of unknown size is written straight into the lease.
        with detector.lease(shapes={"BOXES": (MOST_BOXES, 4)}, outputs=["BOXES"]) as detect:
            for count in (3, 0, MOST_BOXES):
                detect["COUNT"][:] = count
                boxes = detect.infer()["BOXES"]
                sums = classifier.infer({"BOXES": boxes})["SUMS"]
                print(len(boxes), "boxes", sums[:3].tolist())


if __name__ == "__main__":
    main()
