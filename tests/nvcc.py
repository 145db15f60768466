"""Compiles the CUDA code with nvcc, which needs no GPU, and tabulates what ptxas says of it.

Only files that have changed are compiled and listed. Warnings are errors, and so is any float
instruction whose result could differ from the CPU's.
"""

import argparse
import collections
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build" / "nvcc"
WHEELS = ROOT / "build" / "nvcc_wheels"
COLUMNS = {
    "Registers": r"Used (\d+) registers",
    "Shared bytes": r"(\d+) bytes smem",
    "Stack bytes": r"(\d+) bytes stack frame",
    "Spilled bytes": r"(\d+) bytes spill stores",
}

# Fused, approximate or flushing subnormals; or, with no rounding mode, free for ptxas to fuse.
INEXACT = re.compile(
    r"\b(?:(?:fma|mad)\.r\w|\w+\.(?:approx|full)|[\w.]+\.ftz|add|sub|mul)\.f\d\d\b"
)


def installed_nvcc():
    """The machine's nvcc, or else one from NVIDIA's wheels, which go in a folder of their own."""
    if nvcc := shutil.which("nvcc"):
        return nvcc
    toolkit = WHEELS / "nvidia" / "cu13"
    if not (toolkit / "lib64").exists():
        install = ["pip", "install", "--quiet", "--upgrade", "--target", WHEELS, "--group", "nvcc"]
        subprocess.run([sys.executable, "-m", *install], cwd=ROOT, check=True)
        (toolkit / "lib64").symlink_to("lib")  # where nvcc looks
    return toolkit / "bin" / "nvcc"


def configure(architectures):
    options = {
        "CMAKE_CUDA_COMPILER": installed_nvcc(),
        "TORCH_ROOT": Path(importlib.util.find_spec("torch").origin).parent,
        "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
        "DETOPS_CUDA": "on",
        "TORCH_CUDA_ARCH_LIST": architectures,
        "CMAKE_CUDA_FLAGS": "--resource-usage --Werror=all-warnings --keep",
    }
    command = ["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", "--log-level=WARNING"]
    subprocess.run(command + [f"-D{name}={value}" for name, value in options.items()], check=True)


def short_name(signature):
    """The kernel's name, or that of the task which `for_each` runs."""
    signature = re.sub(r"detops::cuda::|\(anonymous namespace\)::|^void ", "", signature)
    return re.search(r"(?:run_items<)?([\w:]+)", signature)[1]


def resource_table(log):
    """Each kernel's highest figures over its instantiations, per architecture."""
    log = subprocess.run(["c++filt"], input=log, capture_output=True, text=True, check=True).stdout
    figures = collections.defaultdict(lambda: collections.defaultdict(list))
    for entry in log.split("Compiling entry function ")[1:]:
        signature, architecture = re.match(r"'(.*)' for 'sm_(\w+)'", entry).groups()
        if not (name := short_name(signature)).startswith("cub::"):
            found = [re.search(pattern, entry) for pattern in COLUMNS.values()]
            figures[name][architecture].append([int(match[1]) if match else 0 for match in found])
    architectures = sorted({key for kernel in figures.values() for key in kernel}, key=int)
    rows = [["Kernel, sm_" + " / sm_".join(architectures), *COLUMNS], ["---", *["---:"] * 4]]
    for name, kernel in sorted(figures.items()):
        highest = [map(max, zip(*kernel[key], strict=True)) for key in architectures]
        cells = [" / ".join(map(str, values)) for values in zip(*highest, strict=True)]
        rows.append([f"`{name}`", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if figures else "Nothing changed."


def inexact_instructions():
    """From the PTX that `--keep` leaves in the build folder."""
    files = sorted(BUILD.glob("*.ptx"))
    assert files, f"no PTX in {BUILD}"
    return [f"{path.name}: {it}" for path in files for it in {*INEXACT.findall(path.read_text())}]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.nvcc", description=__doc__)
    parser.add_argument("architectures", nargs="*", default=["7.5"], help="such as 7.5 9.0")
    parser.add_argument("--all", action="store_true", help="compile unchanged files too")
    options = parser.parse_args()
    configure(";".join(options.architectures))
    command = ["cmake", "--build", BUILD, "--target", "detops_cuda"]
    build = subprocess.run(
        command + ["--clean-first"] * options.all, stdout=subprocess.PIPE, text=True
    )
    if build.returncode:
        print(re.sub(r"(?m)^(ptxas info|.*bytes stack frame).*\n", "", build.stdout))
        return build.returncode
    print(resource_table(build.stdout))
    if found := inexact_instructions():
        print("These may round differently from the CPU:", *found, sep="\n  ")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
