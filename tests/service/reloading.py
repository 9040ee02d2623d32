import json
import re
import signal

from support import wait_until

VERDICT = re.compile(r"reloaded the configuration.*|the reload failed.*")


def rewrite(daemon, config):
    """Replaces the daemon's file with a text, or with these keys."""
    text = config if isinstance(config, str) else json.dumps(config)
    (daemon.directory / "config.yaml").write_text(text)


def hang_up(daemon):
    """Sends SIGHUP, and returns what the daemon logs of the outcome."""
    before = len(daemon.log())
    daemon.send_signal(signal.SIGHUP)
    return wait_until(lambda: VERDICT.search(daemon.log(), before), "the reload").group()


def reload(daemon, config):
    rewrite(daemon, config)
    return hang_up(daemon)
