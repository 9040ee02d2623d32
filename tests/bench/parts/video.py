"""A whole program, as it is and under the accelerator: it decodes 1080p and classifies each frame.

Triton crops and scales the frame, and runs a trained ResNet-18 on the CPU.
"""

import contextlib
import functools
import importlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.by_hand import Port
from bench.findings import Findings, Table
from bench.parts import trained
from bench.parts.accelerator import programs
from bench.processes import Child
from bench.rig import Rig, Settings
from bench.turns import interleave
from support.paths import CACHE

MODELS = Path(__file__).parents[1] / "models"
WIDTH, HEIGHT, FRAMES = 1920, 1080, 30
TURNS_IN_ONE = 10
"""A frame takes far longer than a round trip, so it gets longer turns, and half as many."""


def run(rig: Rig, settings: Settings) -> Findings:
    rig.triton.add_model(trained.MODEL, trained.FOLDER)
    for model in ("crop", "video"):
        rig.triton.add_model(model, MODELS / model)
    answers: dict[int, bytes] = {}

    def take_turn(child: Child, seconds: float) -> list[float]:
        times, logits = child.call(seconds)
        for frame, answer in logits.items():
            if answers.setdefault(frame, answer) != answer:
                raise RuntimeError(f"the programs disagree about frame {frame}")
        return times

    with tempfile.TemporaryDirectory() as folder:
        with programs(rig, classify_video, record_video(Path(folder))) as children:
            turns = {name: functools.partial(take_turn, child) for name, child in children.items()}
            timings = interleave(turns, -(-settings.rounds // 2), TURNS_IN_ONE * settings.turn)
    rows = [
        [name, f"{1e6 / timing.p50_us:.1f}", f"{timing.cpu_us / 1000:.1f}"]
        for name, timing in timings.items()
    ]
    header = ["", "Frames a second, at p50", "Processor ms a frame, in all processes"]
    figures = "; ".join(f"{name}, {rate} and {cpu} ms" for name, rate, cpu in rows)
    sentence = (
        "A whole program that decodes 1080p video, which Triton crops and classifies with "
        "ResNet-18, reaches these frames a second and uses this processor time for each: "
        f"{figures}."
    )
    table = Table("Decoded 1080p through ResNet-18", header, rows)
    return Findings(timings, [table], sentences=[sentence])


def import_opencv() -> Any:
    sys.path.append(str(CACHE / "opencv"))
    return importlib.import_module("cv2")


def record_video(folder: Path) -> str:
    """A pan over blurred noise, as MPEG-4."""
    cv2, path = import_opencv(), str(folder / "pan.mp4")
    noise = np.random.default_rng(0).integers(0, 256, (40, 80, 3), np.uint8)
    scene = cv2.resize(noise, (WIDTH + 8 * FRAMES, HEIGHT), interpolation=cv2.INTER_CUBIC)
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"mp4v"), 30, (WIDTH, HEIGHT))
    for frame in range(FRAMES):
        writer.write(np.ascontiguousarray(scene[:, 8 * frame : 8 * frame + WIDTH]))
    writer.release()
    return path


@contextlib.contextmanager
def classify_video(port: Port, path: str) -> Iterator[object]:
    cv2 = import_opencv()

    def frames() -> Iterator[tuple[int, Any]]:
        while True:
            video = cv2.VideoCapture(path)
            for index in range(FRAMES):
                yield index, video.read()[1]

    def take_turn(seconds: float) -> tuple[list[float], dict[int, bytes]]:
        times, logits, end = [], {}, time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            index, frame = next(decoded)
            tensor = port.api.InferInput("frame", list(frame.shape), "UINT8")
            tensor.set_data_from_numpy(frame)
            logits[index] = client.infer("video", [tensor]).as_numpy("logits").tobytes()
            times.append((time.perf_counter() - start) * 1e6)
        return times, logits

    decoded = frames()
    with port.connect() as client:
        yield take_turn
