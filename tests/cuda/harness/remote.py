"""An object that lives in a process of its own, with an environment of its own."""

import contextlib
import os
import pickle
import subprocess
import sys


class Remote:
    """Makes `factory(*args, **options)` in a new process, and passes method calls on to it."""

    def __init__(self, env, factory, *args, **options):
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self.process.pid
        try:
            self._exchange(factory, args, options)
        except BaseException:
            self.kill()
            raise

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *args, **options: self._exchange(method, args, options)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()

    def _exchange(self, *request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        try:
            result, error = pickle.load(self.process.stdout)
        except EOFError:
            raise ChildProcessError(f"exited with status {self.process.wait()}") from None
        if error:
            raise error
        return result


def serve():
    target = None
    while sys.stdin.buffer.peek(1):
        callee, args, options = pickle.load(sys.stdin.buffer)
        result = error = None
        try:
            if target is None:
                target = callee(*args, **options)
            else:
                result = getattr(target, callee)(*args, **options)
        except Exception as caught:
            error = caught
        pickle.dump((result, error), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
