"""Driving the models that keep a running sum."""


class Track:
    """One sequence, as one client names it."""

    def __init__(self, client, model="running_sums", **key):
        self.client = client
        self.model = model
        self.key = key or {"handle": 1}

    def fields(self, value, start=False, end=False, **fields):
        flags = {"sequence": self.key, "sequence_start": start, "sequence_end": end}
        return {"model": self.model, "inputs": {"INPUT0": [value]}, **flags, **fields}

    def step(self, value, **options):
        return self.client.infer(**self.fields(value, **options))["OUTPUT0"].item()

    def end(self, **fields):
        self.client.call("EndSequence", model=self.model, sequence=self.key, **fields)


def steps_seen(triton, model):
    return [(it["inputs"]["INPUT0"][0], it["start"], it["end"]) for it in triton.journal(model)]


def assert_slot_is_free(client):
    assert Track(client, "running_sum", handle=99).step(42, start=True, end=True) == 42
