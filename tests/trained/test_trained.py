"""The examples fail by themselves if a result differs from that of running the model directly."""

import os
import subprocess

import numpy as np
import pytest

from support import ROOT
from support.paths import TRITON_ENVIRONMENT

EXAMPLES = ROOT / "client-stubs/python/examples/trained"


@pytest.fixture
def run_example(triton, daemon):
    """Runs an example where Triton's packages are, with its model loaded for just that long."""

    def run(script, model, *arguments):
        triton.add_model(model, EXAMPLES / "models" / model)
        try:
            result = subprocess.run(
                [TRITON_ENVIRONMENT / "bin/python", EXAMPLES / script, *arguments],
                env=os.environ
                | {
                    "PYTHONPATH": str(ROOT / "client-stubs/python/src"),
                    "TENSORLEASE_SOCKET": daemon.socket,
                },
                capture_output=True,
                text=True,
                check=False,
            )
        finally:
            triton.unload(model)
        assert result.returncode == 0, result.stderr
        assert daemon.status()["counters"]["registrations"] == 1
        return result.stdout.splitlines()

    return run


def test_minilm_gives_the_same_through_a_lease_and_pairs_sentences_by_meaning(run_example):
    *lines, verdict = run_example("embed_sentences.py", "minilm")

    assert verdict == "6 sentences: the same through the lease as run directly"
    sentences, nearest = zip(*(line.split("  ", 1)[1].split(" -> ") for line in lines), strict=True)
    assert [sentences.index(sentence) for sentence in nearest] == [3, 4, 5, 0, 1, 2]


def test_resnet_gives_the_same_for_32_images_through_a_lease(run_example):
    *lines, verdict = run_example("classify_images.py", "resnet18")

    assert verdict == "32 images: the same through the lease as run directly"
    assert len(lines) == 32
    assert len({line.split(": ")[1] for line in lines}) > 1


def test_resnet_takes_a_short_batch_of_files(run_example, tmp_path):
    grey, colour = tmp_path / "grey.pgm", tmp_path / "colour and wide.ppm"
    noise = np.random.default_rng(0)
    grey.write_bytes(b"P5 50 80 255\n" + noise.bytes(50 * 80))
    colour.write_bytes(b"P6 640 360 255\n" + noise.bytes(640 * 360 * 3))

    *lines, verdict = run_example("classify_images.py", "resnet18", grey, colour)

    assert verdict == "2 images: the same through the lease as run directly"
    assert [line.split(": ")[0] for line in lines] == [str(grey), str(colour)]
