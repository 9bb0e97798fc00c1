"""What a supervised worker gives up before it loads anything: the network, and outliving its parent."""

import ctypes
import errno
import os
import platform
import signal
import socket
import struct
import sys

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 1, 22, 38, 2
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _DENY = 0x7FFF0000, 0x00050000 | errno.EACCES
_IO_URING_SETUP, _X32_CALLS = 425, 0x40000000
# The audit number of each architecture, and that of its `socket` call.
_ARCHITECTURES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}


def enter(parent: int) -> None:
    """Call it before any thread starts: only later threads and children inherit the filter.

    A seccomp filter needs no privilege, so unlike a network namespace it also works inside a container.
    """
    try:
        if sys.platform != "linux" or platform.machine() not in _ARCHITECTURES:
            raise OSError("it needs Linux on x86-64 or Arm64")
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _forbid_network()
    except OSError as error:
        print(f"duoscore: warning: the worker's network cannot be blocked: {error}", file=sys.stderr)
    if os.getppid() != parent:
        os._exit(0)


def _forbid_network() -> None:
    architecture, socket_call = _ARCHITECTURES[platform.machine()]
    # Each is (operation, instructions to skip if true, if false, operand).
    program = [
        (_LOAD, 0, 0, 4),  # The architecture.
        (_IF_EQUAL, 0, 7, architecture),
        (_LOAD, 0, 0, 0),  # The call.
        (_IF_AT_LEAST, 5, 0, _X32_CALLS),
        (_IF_EQUAL, 4, 0, _IO_URING_SETUP),
        (_IF_EQUAL, 0, 4, socket_call),
        (_LOAD, 0, 0, 16),  # Its first argument, the address family.
        (_IF_EQUAL, 2, 0, socket.AF_UNIX),
        (_IF_EQUAL, 1, 0, socket.AF_NETLINK),
        (_RETURN, 0, 0, _DENY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header))


def _prctl(option: int, first: int, second: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
