"""An integration whose library is missing says how to install it."""

import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("extra", "needed"),
    [("torchvision", "torchvision"), ("onnx", "onnxscript"), ("lightning", "lightning")],
)
def test_a_missing_library_names_its_extra(monkeypatch, extra, needed):
    for name in [needed, *(name for name in sys.modules if name.startswith(f"{needed}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"torch_detops.integrations.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"torch_detops.integrations.{extra}")
