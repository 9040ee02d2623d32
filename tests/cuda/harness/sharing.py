"""Finds out, with the driver alone, whether one process can open another's memory."""

import contextlib

from cuda.harness.client import BLOCK
from cuda.harness.driver import CudaError


def why_not_shared(exporter, importer):
    """Takes two `Driver`s, and gives None if the importer reads what the exporter wrote."""
    for driver in exporter, importer:
        driver.use(0)
    with contextlib.ExitStack() as stack:
        pointer = exporter.allocate(BLOCK)
        stack.callback(exporter.free, pointer)
        exporter.write(pointer, b"shared")
        try:
            opened = importer.open(exporter.export(pointer))
        except CudaError as error:
            return " failed with ".join(error.args)
        stack.callback(importer.close, opened)
        return None if importer.read(opened, 6) == b"shared" else "it opened other memory"
