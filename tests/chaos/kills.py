"""Kills clients, the daemon and Triton at random instants, and checks what is left.

The seed decides the faults, their order and each client's work, but not how the kernel schedules
them. Faults overlap: a server stays down while others strike, and may be hit as it recovers.

There are two storms. The first has every kind of work, and every fault but SIGKILL of the daemon:
that cancels streams and ensembles at a random instant, which Triton does not survive from any
client. The second has every fault, and no decoupled streams or ensembles.
"""

import collections
import contextlib
import multiprocessing
import random
import signal
import time

from chaos import footprint
from chaos.load import EXCUSES, Board, run_client
from chaos.models import DECOUPLED, check_every_slot_is_free
from support import DEADLINE, wait_until

# Veterans are never killed, so they keep their session and leases through every restart.
VETERANS = 2
MORTALS = 4
MEAN_GAP_SECONDS = 0.04
MOST_FAULTS_WHILE_DOWN = 3


class Crowd:
    """The clients. They are forks of this process, so a new one costs no imports."""

    def __init__(self, socket, seed, with_cancels=False):
        self._with_cancels = with_cancels
        self.board = Board(VETERANS + MORTALS)
        self._socket = socket
        self._random = random.Random(f"clients {seed}")
        self._processes = [self._fork(seat) for seat in range(VETERANS + MORTALS)]

    def replace_a_mortal(self):
        seat = VETERANS + self._random.randrange(MORTALS)
        self.check()
        self._end(self._processes[seat])
        self._processes[seat] = self._fork(seat)

    def check(self):
        if self.board.read("failures").any():
            wait_until(self._exited, "the client that failed to exit")
        assert not self._exited(), f"the clients in seats {self._exited()} failed or hung"

    def wait_until_all_are_served(self, rounds=1):
        wanted = self.board.read("rounds") + rounds

        def are_served():
            self.check()
            return (self.board.read("rounds") >= wanted).all()

        # A client that hangs gives up first, and shows where.
        wait_until(are_served, "every client to be served", timeout=2 * DEADLINE)

    def close(self):
        for process in self._processes:
            self._end(process)

    def _exited(self):
        return [seat for seat, process in enumerate(self._processes) if not process.is_alive()]

    def _fork(self, seat):
        arguments = self._socket, self.board, seat, self._random.getrandbits(64)
        arguments += (self._with_cancels,)
        process = multiprocessing.get_context("fork").Process(target=run_client, args=arguments)
        process.start()
        return process

    def _end(self, process):
        process.kill()
        process.join()


class Storm:
    def __init__(self, triton, daemon, crowd, seed):
        self.done = collections.Counter()
        self._triton, self._daemon, self._crowd = triton, daemon, crowd
        self._random = random.Random(f"faults {seed}")
        self._down = {}
        """Each server that is down, and how many more faults it stays down for."""

    def blow(self, clients, daemons, hand_overs, tritons):
        faults = [self._kill_client] * clients + [self._kill_daemon] * daemons
        faults += [self._hand_over] * hand_overs + [self._kill_triton] * tritons
        self._random.shuffle(faults)
        for fault in faults:
            time.sleep(self._random.expovariate(1 / MEAN_GAP_SECONDS))
            self._check_servers()
            fault()
            for server in list(self._down):
                self._down[server] -= 1
                if self._down[server] < 0:
                    self._revive(server)
                    if not self._down and self._random.random() < 0.7:
                        self.calm_down()
        self.calm_down()
        self._check_servers()

    def _check_servers(self):
        for server in self._triton, self._daemon:
            assert server in self._down or server.running, f"{server.name} ended by itself"

    def calm_down(self):
        """From when this returns until the next server falls, no request may fail."""
        for server in list(self._down):
            self._revive(server)
        self._check_servers()
        self._daemon.wait_for_upstream()
        self._crowd.wait_until_all_are_served()
        self._crowd.board.calm = 1 + self.done.total()

    def _kill_client(self):
        self._crowd.replace_a_mortal()
        self.done["client kills"] += 1

    def _kill_daemon(self):
        self._doom(self._daemon)
        self._daemon.end(signal.SIGKILL)
        self.done["daemon kills"] += 1
        if self._random.random() < 0.3:
            self._daemon.launch()
            time.sleep(self._random.uniform(0, 0.04))
            self._daemon.end(signal.SIGKILL)
            self.done["further kills of a starting daemon"] += 1

    def _hand_over(self):
        self._doom(self._daemon)
        self._daemon.hand_over()
        self.done["hand-overs"] += 1

    def _kill_triton(self):
        self._doom(self._triton)
        self._triton.kill()
        self.done["Triton kills"] += 1

    def _doom(self, server):
        if server in self._down:
            self._revive(server)
        self._check_servers()
        self._crowd.board.calm = 0
        self._down[server] = self._random.randint(0, MOST_FAULTS_WHILE_DOWN)

    def _revive(self, server):
        del self._down[server]
        if server is self._daemon:
            server.start(wait_for_upstream=False)
        else:
            server.start()


def weather(triton, daemon, seed, with_cancels, **faults):
    """One storm. Afterwards no session, lease, file or sequence may be left."""
    with contextlib.closing(Crowd(daemon.socket, seed, with_cancels)) as crowd:
        storm = Storm(triton, daemon, crowd, seed)
        storm.calm_down()
        storm.blow(**faults)
        crowd.wait_until_all_are_served(rounds=14)
    assert not crowd.board.read("failures").any(), "a client failed at the very end"

    wait_until(lambda: not daemon.status().get("sessions"), "the sessions to go")
    assert not daemon.files()
    check_every_slot_is_free(daemon.socket)
    assert triton.running, "triton ended by itself"
    figures = storm.done + collections.Counter(
        {"answers checked": crowd.board.read("answers").sum()}
    )
    figures.update({f"errors, {reason}": crowd.board.read(reason).sum() for reason in EXCUSES})
    return figures


def run(triton, daemon, seed, daemons, **faults):
    """Returns the figures of a run that passed."""
    with contextlib.closing(Crowd(daemon.socket, seed)) as crowd:
        crowd.board.calm = 1
        crowd.wait_until_all_are_served(rounds=9)
    daemon.wait_until_empty()
    baseline = footprint.at_rest({server: server.pid for server in (daemon, triton)})
    half = {name: count // 2 for name, count in faults.items()}
    rest = {name: count - half[name] for name, count in faults.items()}

    triton.load(DECOUPLED)
    figures = weather(triton, daemon, seed, with_cancels=True, daemons=0, **rest)
    # The regions that failed ensembles have read stay registered for as long as this Triton lives.
    triton.models.remove(DECOUPLED)
    triton.restart()
    figures.update(weather(triton, daemon, seed, with_cancels=False, daemons=daemons, **half))

    daemon.wait_until_empty()
    assert len(triton.registrations()) == 1, "Triton should have only this daemon's canary"
    assert "saved state" not in daemon.log(), "a daemon could not use the last one's state"
    figures = dict(sorted(figures.items()))
    for server, before in baseline.items():
        # Triton may never close the connection of a client that was killed with a stream open.
        after = footprint.back_at(
            before, server.name, server.pid, daemons if server is triton else 0
        )
        figures[f"{server.name}, descriptors"] = f"{before.descriptors} -> {after.descriptors}"
    return figures
