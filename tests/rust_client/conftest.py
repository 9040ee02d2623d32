from conformance.library_tests import daemon, machine, surroundings, triton

__all__ = ["daemon", "machine", "surroundings", "triton"]
