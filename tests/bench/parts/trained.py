"""One image through a trained ResNet-18, on the CPU in Triton's Python backend."""

import dataclasses

import numpy as np

from bench import contenders as python
from bench.findings import Findings, timing_table
from bench.rig import Rig, Settings
from bench.turns import compare, fastest
from bench.workloads import Tensor, Workload
from support import ROOT

MODEL = "resnet18"
FOLDER = ROOT / "client-stubs/python/examples/trained/models" / MODEL
IMAGE = Tensor("images", np.float32, (1, 3, 224, 224))
SCORES = Tensor("logits", np.float32, (1, 1000))
GREY_LEVELS = (-1, 0, 1)


def run(rig: Rig, settings: Settings) -> Findings:
    rig.triton.add_model(MODEL, FOLDER)
    # The right answers are those that Triton gives when no memory is shared.
    work = Workload(MODEL, IMAGE, SCORES, answers={})
    with python.inline(rig.ports[0], work) as request:
        work = dataclasses.replace(work, answers={level: request(level) for level in GREY_LEVELS})
    timings = compare(python.main_ways(rig), work, settings.rounds, settings.turn)
    leased, sent = timings[python.IO_INFER].p50_us, fastest(timings, python.INLINE)
    sentence = (
        f"One image through ResNet-18 on the CPU takes {leased / 1000:.1f} ms with `io.infer`, and "
        f"{sent / 1000:.1f} ms inline without the daemon."
    )
    table = timing_table("One image through ResNet-18", timings)
    return Findings(timings, [table], sentences=[sentence])
