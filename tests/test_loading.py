"""A library that is missing, broken or without CUDA gives one error, with the cause and the fix."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import torch_detops as detops
from tests.processes import output_of
from torch_detops._extension import with_value_errors

PACKAGE = Path(detops.__file__).parent
BUILT = json.loads((PACKAGE / "_build_info.json").read_text())
FOUND = f"torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}"


@pytest.fixture
def package(tmp_path):
    """A copy of the package without its library."""
    return shutil.copytree(PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("*.so"))


def import_error(package):
    spec = importlib.util.spec_from_file_location("loader", package / "_extension.py")
    with pytest.raises(ImportError) as caught:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    message = str(caught.value)
    assert FOUND in message and "pip install" in message
    return message


def test_missing_library(package):
    message = import_error(package)
    assert "libtorch_detops.so: cannot open shared object file" in message
    assert f"compiled with {BUILT['torch']}), CUDA {BUILT['cuda'] or 'none'}" in message


def test_sources_that_were_never_built(package):
    (package / "_build_info.json").unlink()
    message = import_error(package)
    assert "no build was found" in message and "make build" in message


def test_corrupt_library(package):
    (package / "libtorch_detops.so").write_text("not a library" * 100)
    assert "invalid ELF header" in import_error(package)


def test_library_that_needs_a_newer_torch(package):
    (package / "newer.cpp").write_text(
        "extern int only_in_newer_torch; int* p = &only_in_newer_torch;"
    )
    output_of("c++", "-shared", "-fPIC", "newer.cpp", "-o", "libtorch_detops.so", cwd=package)
    assert "undefined symbol: only_in_newer_torch" in import_error(package)


OPS = sorted(
    name.removeprefix("torch_detops::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("torch_detops::")
    and name != "torch_detops::_pad_targets"  # only ever given CPU tensors
    and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
)


@pytest.mark.skipif(BUILT["cuda"] is not None, reason="this build has CUDA kernels")
@pytest.mark.parametrize("name", OPS)
def test_cuda_tensor_given_to_a_cpu_build(name):
    """Dispatches as a CUDA tensor would, which needs no GPU."""
    op = getattr(torch.ops.torch_detops, name).default
    samples = {"Tensor": torch.zeros(1), "float": 0.5, "int": 1, "bool": False, "str": ""}
    samples |= {"Optional[Tensor]": None, "Optional[float]": None}
    required = {
        argument.name: samples.get(str(argument.type), [])
        for argument in op._schema.arguments
        if not argument.has_default_value()
    }
    with pytest.raises(RuntimeError, match=f"^{name}: got a CUDA tensor") as caught:
        op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), **required)
    assert all(part in str(caught.value) for part in (FOUND, BUILT["torch"], "Fix:"))


def test_import_is_silent_and_loads_no_optional_dependency(tmp_path):
    optional = ["torchvision", "onnx", "onnxscript", "lightning", "matplotlib", "msgspec"]
    script = (
        f"import sys, torch_detops; print([name for name in {optional} if name in sys.modules])"
    )
    command = [sys.executable, "-W", "error", "-c", script]
    assert output_of(*command, cwd=tmp_path, PYTHONPATH=PACKAGE.parent) == "[]\n"


def test_bad_input_is_a_value_error_where_torch_reports_a_runtime_error(monkeypatch):
    def op(message):
        raise RuntimeError(message)

    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.15.0"))
    with pytest.raises(ValueError, match=r"^nms: boxes must have shape \[N, 4\], got \[3\]$"):
        with_value_errors(op)("nms: boxes must have shape [N, 4], got [3]")
    with pytest.raises(RuntimeError, match="out of memory"):
        with_value_errors(op)("CUDA out of memory")
