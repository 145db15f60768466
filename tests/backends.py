"""The back ends that the `device` fixture runs a test on: CPU instruction sets, "cuda", "simt"."""

import contextlib
import os
import zlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_detops as detops
from torch_detops._extension import cuda_version, native

EMULATED = cuda_version == "emulated"

if EMULATED:
    AVAILABLE = ("simt",)
elif cuda_version and torch.cuda.is_available():
    AVAILABLE = (*detops.available_cpu_isas(), "cuda")
else:
    AVAILABLE = detops.available_cpu_isas()


@contextlib.contextmanager
def _emulation(on):
    previous = native.simt_emulate(on)
    try:
        yield
    finally:
        native.simt_emulate(previous)


def cpu_kernels():
    """Within this context, CPU tensors go to the CPU kernels even under the SIMT shim."""
    return _emulation(False) if EMULATED else contextlib.nullcontext()


def thinned(cases, step):
    """All the cases, except under the slow SIMT shim, which gets every `step`-th."""
    return list(cases)[:: step if EMULATED else 1]


def barriers():
    """How many barriers the SIMT shim's blocks have passed; always 0 on a GPU."""
    return native.simt_barriers() if EMULATED else 0


def moved(values, device):
    """Nested lists, tuples and dicts, with each of their tensors on `device`."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


def assert_same_tensors(actual, expected):
    actual, expected = (tree_leaves(moved(values, "cpu")) for values in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_equals_cpu(device, op, *args, **options):
    """Checks that `op` gives the CPU kernels' result on `device`, exactly, and returns it."""
    with cpu_kernels():
        expected = moved(op(*args, **options), "cpu")  # which computes deferred curves here
    assert_same_tensors(op(*moved(args, device), **moved(options, device)), expected)
    return expected


@contextlib.contextmanager
def use(backend, seed):
    """Yields the device whose tensors reach `backend`. `seed` fixes the shim's order of threads."""
    if backend == "cuda":
        yield torch.device("cuda", torch.cuda.current_device())
        torch.cuda.synchronize()
    elif backend == "simt":
        native.simt_seed(zlib.crc32((seed + os.environ.get("SIMT_SEED", "")).encode()))
        with _emulation(True):
            yield torch.device("cpu")
    else:
        default = detops.get_cpu_isa()
        detops.set_cpu_isa(backend)
        yield torch.device("cpu")
        detops.set_cpu_isa(default)
