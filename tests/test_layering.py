"""Calls flow one way: Python, binding, cpu or cuda, core."""

import ast
import re
import sys

import pytest

from tests.processes import ROOT, output_of

CSRC = ROOT / "csrc"
MAY_INCLUDE = {
    "core": {"core"},
    "cpu": {"core", "cpu"},
    "cuda": {"core", "cuda"},
    "binding": {"core", "cpu", "cuda", "binding", "torch"},
}
LIBRARY_OF_FOLDER = {
    "ATen": "torch",
    "c10": "torch",
    "torch": "torch",
    "cub": "cuda",
    "thrust": "cuda",
}
SOURCES = sorted(str(path.relative_to(CSRC)) for path in CSRC.rglob("*") if path.is_file())


def includes(source):
    return re.findall(r'^\s*#\s*include\s*([<"])(.*?)[>"]', (CSRC / source).read_text(), re.M)


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_includes_point_one_way(layer):
    for source in (source for source in SOURCES if source.startswith(f"{layer}/")):
        for quote, header in includes(source):
            folder = header.split("/")[0]
            target = folder if quote == '"' else LIBRARY_OF_FOLDER.get(folder, layer)
            assert target in MAY_INCLUDE[layer] and ".." not in header, f"{source}: {header}"


def test_every_source_is_in_a_layer_and_core_has_only_headers():
    assert SOURCES and {source.split("/")[0] for source in SOURCES} <= set(MAY_INCLUDE)
    assert all(source.endswith(".h") for source in SOURCES if source.startswith("core/"))


def test_only_the_stable_headers_of_torch_are_included():
    headers = {header for source in SOURCES for _, header in includes(source)}
    from_torch = {name for name in headers if re.match("torch/|ATen/|c10/", name)}
    stable = ("torch/csrc/stable/", "torch/headeronly/", "torch/csrc/inductor/aoti_torch/c/")
    assert from_torch and not [name for name in from_torch if not name.startswith(stable)]


def test_references_do_not_import_the_package():
    for path in (ROOT / "tests" / "reference").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "torch_detops" not in ast.unparse(node), path


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_wide_instructions_cannot_be_linked_into_baseline_code(isa):
    """The linker keeps any one copy of a weak symbol, and initialisers run on every processor."""
    objects = sorted((ROOT / "build/cmake/CMakeFiles" / f"detops_{isa}.dir").rglob("*.o"))
    if not objects:
        pytest.skip(f"this checkout has no {isa} build")
    listing = output_of("nm", "--defined-only", "--portability", *objects, cwd=ROOT)
    symbols = re.findall(r"^(\S+) (\w) ", listing, re.M)
    assert not [name for name, _ in symbols if name.startswith("_GLOBAL__sub_I")]
    shared = {name for name, kind in symbols if kind in "TWVu" and not name.startswith("DW.ref.")}
    mangled_namespace = f"{len(isa)}{isa}"
    assert shared and not [name for name in shared if mangled_namespace not in name]


def test_the_gpu_benchmark_imports_no_cpu_peer():
    """It must run on a machine that can install nothing."""
    code = "import sys, benchmarks.gpu.__main__; print(*sys.modules)"
    modules = output_of(sys.executable, "-c", code, cwd=ROOT).split()
    assert "benchmarks.gpu.sweep" in modules and "benchmarks.peers" not in modules
