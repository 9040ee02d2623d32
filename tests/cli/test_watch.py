import contextlib
import json
import os
import pty
import select
import subprocess
import termios

from support import DEADLINE


@contextlib.contextmanager
def watching(daemon, *flags, stdout=subprocess.PIPE):
    command = [daemon.binary, "status", "--watch", "--interval", "50ms", "--socket", daemon.socket]
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen([*command, *flags], stdout=stdout, env=env) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_prints_a_line_of_json_each_time_and_outlasts_the_daemon(
    make_daemon, no_triton, wait_until
):
    daemon = make_daemon(no_triton)
    with watching(daemon, "--json") as watch:

        def next_document():
            return json.loads(watch.stdout.readline())

        assert next_document()["pid"] == daemon.pid
        daemon.stop()
        wait_until(lambda: "not running" in next_document().get("error", {}).get("message", ""))
        daemon.start()
        wait_until(lambda: next_document().get("pid") == daemon.pid)


def test_it_ends_with_its_reader(make_daemon, no_triton):
    with watching(make_daemon(no_triton)) as watch:
        assert watch.stdout.readline().startswith(b"DEGRADED  ")
        watch.stdout.close()
        assert watch.wait(DEADLINE) != 0


def test_on_a_terminal_it_redraws_what_fits_with_the_verdict_in_colour(make_daemon, no_triton):
    home = b"\x1b[H\x1b[J"
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (4, 500))
    shown = b""
    with watching(make_daemon(no_triton), stdout=theirs):
        while shown.count(home) < 2:
            assert select.select([ours], [], [], DEADLINE)[0]
            shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    frame = shown.split(home)[1]
    assert frame.startswith(b"\x1b[1;33mDEGRADED\x1b[0m  ")
    assert frame.count(b"\n") == 3
