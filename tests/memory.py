"""This process's memory, as Linux reports it."""

import ctypes
import re
from pathlib import Path


def status_bytes(name):
    """A field of /proc/self/status, such as VmRSS."""
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class _MallocInfo(ctypes.Structure):
    _fields_ = (("values", ctypes.c_size_t * 10),)


def allocated_bytes():
    """What malloc has handed out and not got back. Needs glibc 2.33."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo
    values = read().values
    return values[4] + values[7]  # hblkhd and uordblks
