"""The CPU kernels give the same bits on other processors, under qemu, and from another compiler.

`make test-install` runs these. On Debian they need qemu-user, g++-aarch64-linux-gnu and clang.
"""

import pytest

from tests.processes import ROOT, every_route, on_x86, output_of

SOURCES = ROOT / "tests" / "portable"
ARM = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]


def build(compiler, *options):
    folder = ROOT / "build" / "portable" / compiler
    options = f"-DCMAKE_CXX_COMPILER={compiler}", *options
    output_of("cmake", "-S", SOURCES, "-B", folder, "-GNinja", *options, cwd=ROOT)
    output_of("cmake", "--build", folder, cwd=ROOT)
    return folder / "hash_outputs"


@pytest.fixture(scope="module")
def expected():
    _, *hashes = output_of(build("g++"), cwd=ROOT).splitlines()
    assert len(set(hashes)) == len(hashes) == 48 * 7
    return hashes


@every_route
@on_x86
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize(("processor", "isa"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_older_x86(expected, compiler, processor, isa):
    output = output_of("qemu-x86_64", "-cpu", processor, build(compiler), cwd=ROOT)
    assert output.splitlines() == [isa, *expected]


@every_route
@on_x86
def test_aarch64(expected):
    output = output_of("qemu-aarch64", build("aarch64-linux-gnu-g++", *ARM), cwd=ROOT)
    assert output.splitlines() == ["baseline", *expected]


@every_route
def test_clang(expected):
    assert output_of(build("clang++"), cwd=ROOT).splitlines()[1:] == expected


def test_the_driver_keeps_up_with_the_kernels():
    """The one test of this file that every run can afford."""
    flags = "-std=c++17", "-fsyntax-only", "-Icsrc"
    assert output_of("c++", *flags, SOURCES / "hash_outputs.cpp", cwd=ROOT) == ""
