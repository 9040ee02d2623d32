"""What each client does until it is killed: every kind of request, with every answer checked."""

import concurrent.futures
import faulthandler
import itertools
import mmap
import os
import random
import signal
import time

import numpy as np

import tensorlease
from chaos.models import BRANCHES, DECOUPLED, PLAIN, STATEFUL, check_answer, check_equal, question
from support import DEADLINE

# What a client may be told while a server is away. Never that its session or a lease is gone.
EXCUSES = (
    "DAEMON_UNAVAILABLE",
    "SHUTTING_DOWN",
    "UPSTREAM_UNAVAILABLE",
    "MODEL_UNAVAILABLE",
    "SEQUENCE_LOST",
    "SEQUENCE_STEP_MISSED",
)
COUNTERS = ("answers", "rounds", "failures", *EXCUSES)
LONGEST = 20_000
RAW_BYTES = 280_000
# The longest outlasts a restart of the daemon, so that its output comes when the next one serves.
DELAYS = {0.0: 84, 0.002: 10, 0.02: 5, 0.3: 1}


class Board:
    """Counters in memory that outlives a killed client. Each seat has a row to write."""

    def __init__(self, seats):
        cells = np.frombuffer(mmap.mmap(-1, 8 * (1 + seats * len(COUNTERS))), np.int64)
        self._calm, self._rows = cells[:1], cells[1:].reshape(seats, -1)

    @property
    def calm(self):
        """The number of the present spell without a server's fault, or 0 if there is none."""
        return int(self._calm[0])

    @calm.setter
    def calm(self, spell):
        self._calm[0] = spell

    def count(self, seat, counter):
        self._rows[seat, COUNTERS.index(counter)] += 1

    def read(self, counter):
        """Its value for each seat."""
        return self._rows[:, COUNTERS.index(counter)].copy()


def run_client(socket, board, seat, seed, with_cancels):
    """Runs until it is killed or orphaned. A hang ends it with the stacks of its threads."""
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.register(signal.SIGALRM, chain=True)
    load = Load(socket, board, seat, seed, with_cancels)
    try:
        while os.getppid() == parent:
            signal.alarm(int(DEADLINE))
            load.attempt_a_round()
    except BaseException:
        board.count(seat, "failures")  # In case it is killed before it has said why.
        raise


class Load:
    """`with_cancels` adds work that Triton 2.51 survives only if the daemon ends it with care."""

    def __init__(self, socket, board, seat, seed, with_cancels=False):
        self._socket, self._board, self._seat = socket, board, seat
        self._random = random.Random(seed)
        self._client = self._io = self._keepsake = None
        rounds = [
            *(self._use_arrays, self._use_kept_lease, self._use_new_lease, self._give_up),
            *(self._overlap_requests, self._run_sequence, self._stream, self._lease_raw_memory),
            self._pipeline_sequence,
        ]
        if with_cancels:
            rounds += [self._read_stream, self._abandon_stream, self._run_ensemble]
            rounds += [self._fail_ensemble]
        self._rounds = itertools.cycle(self._random.sample(rounds, len(rounds)))

    def attempt_a_round(self):
        calm = self._board.calm
        try:
            self._set_up()
            next(self._rounds)()
            self._use_keepsake()
        except tensorlease.Error as error:
            if error.reason not in EXCUSES or (calm and calm == self._board.calm):
                raise
            self._board.count(self._seat, error.reason)
            time.sleep(self._random.uniform(0, 0.03))
        else:
            self._board.count(self._seat, "rounds")

    def close(self):
        if self._client is not None:
            self._client.close()

    def _set_up(self):
        """Gets, once, what the client keeps through every restart."""
        if self._client is None:
            pool = self._random.choice([{}, {"pool_bytes": 0}])
            self._client = tensorlease.connect(self._socket, name=f"seat {self._seat}", **pool)
            self._session_id = self._client.session_id
        if self._keepsake is None:
            self._kept_values = question(self._random.getrandbits(32), 1024)
            self._keepsake = self._client.lease(4096).array(np.uint32, (1024,), 0)
            self._keepsake[:] = self._kept_values
        if self._io is None:
            self._model = self._client.model(PLAIN)
            self._stateful = self._client.model(STATEFUL)
            self._io = self._lease_layout()

    def _use_keepsake(self):
        """Memory that was written once is still the client's, and still what Triton reads."""
        self._check(self._model.infer({"INPUT0": self._keepsake}), self._kept_values)
        check_equal(self._keepsake, self._kept_values, "a kept lease")
        check_equal(self._client.session_id, self._session_id, "the session's number")

    def _use_arrays(self):
        # An output of over 1 MiB comes back in a lease that the daemon makes.
        values = self._question(self._random.choice([2, 100, LONGEST, 300_000]))
        self._check(self._model.infer({"INPUT0": values}, **self._any_route()), values)

    def _use_kept_lease(self):
        for _ in range(3):
            self._run_frame(self._io)

    def _use_new_lease(self):
        with self._lease_layout() as io:
            self._run_frame(io)

    def _give_up(self):
        """The late output must not land in the result that follows."""
        self._io["INPUT0"] = values = self._question(delay=0.01)
        try:
            self._check(self._io.infer(timeout=0.002, **self._any_route()), values)
        except tensorlease.TimedOutError:
            self._run_frame(self._io)

    def _overlap_requests(self):
        asked = [self._question() for _ in range(4)]
        futures = [self._model.submit({"INPUT0": each}, **self._any_route()) for each in asked]
        cancelled = self._random.choice(futures)
        cancelled.cancel()
        concurrent.futures.wait(set(futures) - {cancelled})
        for future, values in zip(futures, asked, strict=True):
            if future is not cancelled:
                self._check(future.result(), values)

    def _run_sequence(self):
        """The ids are few, so clients collide. Half of the sequences are left for the daemon."""
        steps, carry = self._random.randint(1, 4), 0
        with self._stateful.sequence(id=self._random.choice([None, 1, 2])) as sequence:
            for step in range(1, steps + 1):
                values = self._question()
                end = step == steps and self._random.random() < 0.5
                self._check(sequence.infer({"INPUT0": values}, end=end), values, carry)
                carry += int(values[-1])
                self._linger()

    def _stream(self):
        values = self._question()
        [part] = self._model.stream({"INPUT0": values})
        self._check(part, values)

    def _pipeline_sequence(self):
        """If one step fails, none after it may give an answer that leaves it out."""
        asked, carry = [self._question() for _ in range(5)], 0
        with self._stateful.sequence() as sequence:
            futures = [sequence.submit({"INPUT0": values}) for values in asked]
            concurrent.futures.wait(futures)
        for future, values in zip(futures, asked, strict=True):
            if not future.exception():
                self._check(future.result(), values, carry)
            carry += int(values[-1])
        for future in futures:
            future.result()

    def _read_stream(self):
        count = self._random.randint(0, 20)
        parts = self._client.model(DECOUPLED).stream({"COUNT": [count]})
        check_equal([part["INDEX"].item() for part in parts], list(range(count)), "a stream")

    def _abandon_stream(self):
        """Those that send without a long pause are left to streams.py."""
        count = self._random.choice([2, 5, -1])
        with self._client.model(DECOUPLED).stream({"COUNT": [count]}) as stream:
            check_equal(next(stream)["INDEX"], [0], "a stream's first part")

    def _run_ensemble(self):
        values = self._question()
        inputs = {"FIRST": self._question(), "INPUT0": values}
        self._check(self._client.model(BRANCHES).infer(inputs, **self._any_route()), values)

    def _fail_ensemble(self):
        """The model refuses an empty input. The lease goes while the other step may be queued."""
        inputs = {"FIRST": np.zeros(0, np.uint32), "INPUT0": self._question(LONGEST, delay=0.02)}
        try:
            self._client.model(BRANCHES).infer(inputs, **self._any_route())
        except tensorlease.Error as error:
            if "the input is empty" not in str(error):
                raise
        else:
            raise AssertionError("an ensemble's failure was lost")
        self._client.trim()

    def _lease_raw_memory(self):
        with self._client.lease(RAW_BYTES) as lease:
            memory = lease.array(np.uint8, (RAW_BYTES,), 0)
            check_equal(memory, np.zeros_like(memory), "a new lease")
            memory[:] = 0xA5

    def _run_frame(self, io):
        io["INPUT0"] = values = self._question()
        result = io.infer(**self._any_route())
        self._linger()  # The result is a view, which a stray write would spoil meanwhile.
        self._check(result, values)

    def _lease_layout(self):
        return self._model.lease(shapes={"INPUT0": (LONGEST,), "OUTPUT0": (LONGEST,)})

    def _question(self, length=None, delay=None):
        if delay is None:
            [delay] = self._random.choices(list(DELAYS), list(DELAYS.values()))
        length = length or self._random.randint(2, LONGEST)
        return question(self._random.getrandbits(32), length, delay)

    def _any_route(self):
        """A request with a float among its parameters goes to Triton over gRPC, not HTTP."""
        return self._random.choice([{}, {"parameters": {"route": 0.5}}])

    def _linger(self):
        time.sleep(self._random.uniform(0, 0.01))

    def _check(self, result, values, carry=0):
        check_answer(result, values, carry)
        self._board.count(self._seat, "answers")
