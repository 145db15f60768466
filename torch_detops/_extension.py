"""Loads the compiled library, and explains a load that fails."""

import ctypes
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

# The variable lets the tests load another build, such as the one that emulates CUDA.
_FOLDER = Path(os.environ.get("DETOPS_LIBRARY_DIR") or Path(__file__).parent)
_LIBRARY = _FOLDER / "libtorch_detops.so"
_BUILD_INFO = _FOLDER / "_build_info.json"
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir <torch_detops source>"


def _build_info() -> dict[str, str | None]:
    return json.loads(_BUILD_INFO.read_bytes()) if _BUILD_INFO.exists() else {}


def _versions() -> str:
    built = _build_info()
    built_for = (
        f"torch >= 2.10 (compiled with {built['torch']}), CUDA {built['cuda'] or 'none'}"
        if built
        else "unknown, as no build was found"
    )
    found = f"torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}"
    return f"  Built for: {built_for}\n  Found:     {found}"


def _load() -> ctypes.CDLL:
    try:
        torch.ops.load_library(str(_LIBRARY))
    except OSError as error:
        raise ImportError(
            "torch_detops could not load its compiled library.\n"
            f"  Cause:     {error.__cause__ or error}\n{_versions()}\n"
            f"  Fix:       with torch >= 2.10 installed, run `{_REINSTALL}`.\n"
            "             Inside a source checkout, run `make build` or import from another folder."
        ) from None
    return ctypes.CDLL(str(_LIBRARY))


native = _load()
ops = torch.ops.torch_detops
registrations = torch.library.Library("torch_detops", "FRAGMENT")
cuda_version = _build_info().get("cuda")


def has_kernels_for(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and cuda_version is not None)


def raise_if_bad_input(error: RuntimeError) -> None:
    """From 2.15 on, torch turns the ValueError for bad input into a RuntimeError."""
    if re.match(r"\w+: .+ must .+, got ", str(error)):
        raise ValueError(str(error)) from None


def with_value_errors(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, raising ValueError for bad input."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            raise_if_bad_input(error)
            raise

    return op if torch.__version__ < "2.15.0.dev0" else call


# `dispatch(op._handle, ...)` saves an eager call up to 1 µs. It skips __torch_function__.
dispatch = torch._C._dispatch_call_boxed


def register(name: str, *, differentiable: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Decorates the fake kernel of an op, and adds what else every op needs.

    An op that is `differentiable` registers its own backward.
    """

    def refuse_cuda(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{name}: got a CUDA tensor, but this build of torch_detops has no CUDA kernels.\n"
            f"{_versions()}\n"
            "  Fix:       install a CUDA toolkit of torch's major version, put its nvcc on PATH,\n"
            f"             and run `DETOPS_CUDA=on {_REINSTALL}`.\n"
            "             Or move the inputs to the CPU with .cpu()."
        )

    if not cuda_version:
        registrations.impl(name, refuse_cuda, "CUDA")
    if not differentiable:
        # Outputs then carry no graph, at no cost per call.
        registrations.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return torch.library.register_fake(f"torch_detops::{name}", lib=registrations)
