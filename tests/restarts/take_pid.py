"""`take_pid.py PID` makes a process with that pid, which lasts until standard input closes.

It prints "taken", or else the name of the error. It needs root and Linux 5.5.
"""

import ctypes
import errno
import os
import signal
import struct
import sys

CLONE3 = 435  # On every architecture.


def main(pid):
    wanted = ctypes.c_int(int(pid))
    # struct clone_args, of which only exit_signal, set_tid and set_tid_size are not zero.
    arguments = struct.pack("32xQ24xQQ", signal.SIGCHLD, ctypes.addressof(wanted), 1)
    libc = ctypes.PyDLL(None, use_errno=True)
    child = libc.syscall(ctypes.c_long(CLONE3), arguments, ctypes.c_size_t(len(arguments)))
    if child == 0:
        os.read(0, 1)
        os._exit(0)
    print("taken" if child > 0 else errno.errorcode[ctypes.get_errno()], flush=True)
    if child > 0:
        os.waitpid(child, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
