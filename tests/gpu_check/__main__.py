"""Builds for this machine's GPU, tests, sanitises and benchmarks, and writes one report.

Needs nvcc, CMake, Ninja, torch, torchvision and pytest, but no network. Goes on after a part that
fails, and exits 1 if any did.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
RUNTIME_TESTS = "tests/test_cuda_runtime.py"
SANITISERS = ("memcheck", "racecheck", "initcheck")
# The parts of a stage run side by side, until so many seconds after the start. A stage thus gets
# what the earlier ones left over, and the whole ends within 8 minutes.
STAGES = [(("build",), 240), (("parity", "runtime", *SANITISERS), 380), (("bench",), 460)]
SECONDS_TO_SUM_UP = 10
PARTS = [name for names, _ in STAGES for name in names]
REPORTED_LINES = 100


@dataclass
class Outcome:
    verdict: str  # passed, FAILED or skipped, and why
    output: str = ""
    seconds: float = 0


def search_path():
    """Also the tools of an environment that was not activated, and of a toolkit not on PATH."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts"), str(toolkit)])


def build_commands():
    """Bypasses setup.py, as the machine's setuptools may be too old to read pyproject.toml."""
    folder = ROOT / "build" / "cmake"
    options = {
        "TORCH_ROOT": Path(torch.__file__).parent,
        "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
        "DETOPS_CUDA": "on",
        "TORCH_CUDA_ARCH_LIST": "",
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    return [
        ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "--log-level=WARNING", *defines],
        ["cmake", "--build", folder],
        ["cmake", "--install", folder, "--component", "python", "--prefix", ROOT / "torch_detops"],
    ]


def pytest_command(rehearsal, *arguments):
    runner = ["tests.simt", "--no-build"] if rehearsal else ["pytest", "--backend=cuda"]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.gpu_check.absent_modules"]
    return [sys.executable, "-m", *runner, *options, *arguments]


def commands(part, rehearsal):
    if part == "build":
        shim = ["cmake", "--build", ROOT / "build" / "cmake", "--target", "simt"]
        return build_commands() + [shim] * rehearsal
    if part == "parity":
        workers = f"-n{min(max(os.cpu_count() // 2, 2), 8)}"
        parallel = [workers] if importlib.util.find_spec("xdist") else []
        return [pytest_command(rehearsal, *parallel, f"--ignore={RUNTIME_TESTS}")]
    if part == "runtime":
        return [pytest_command(rehearsal, RUNTIME_TESTS)]
    if part == "bench":
        return [
            [sys.executable, "-m", "benchmarks.gpu", "--rehearse" if rehearsal else "--kernels"]
        ]
    # Only our kernels are instrumented, except by initcheck, which must see torch's writes.
    only_ours = [] if part == "initcheck" else ["--kernel-name", "kns=detops"]
    sanitiser = ["compute-sanitizer", "--tool", part, "--error-exitcode", "1", *only_ours]
    sanitiser += ["--report-api-errors", "no"]  # torch probes with calls that may fail
    return [sanitiser + pytest_command(rehearsal, RUNTIME_TESTS, "-k", "equals_the_cpu")]


def execute(command, log, variables, deadline):
    """Returns what went wrong, or None."""
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        return str(error)
    try:
        status = process.wait(deadline - time.monotonic())
        return f"exit status {status}" if status else None
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_SUM_UP)
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_part(part, deadline, options):
    if part in SANITISERS and options.rehearse:
        return Outcome("skipped: compute-sanitizer needs a GPU")
    if part in SANITISERS and not shutil.which("compute-sanitizer"):
        return Outcome("skipped: compute-sanitizer is not on PATH")
    variables = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "2"}
    if part in SANITISERS:
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or overruns stay inside torch's pool
    start, path = time.monotonic(), options.out / f"{part}.log"
    with path.open("w") as log:
        for command in commands(part, options.rehearse):
            if fault := execute(command, log, variables, deadline):
                break
    output = path.read_text(errors="replace")
    if part in SANITISERS and "Device not supported" in output:
        return Outcome("skipped: compute-sanitizer does not support this device", output)
    return Outcome(f"FAILED: {fault}" if fault else "passed", output, time.monotonic() - start)


def first_line(*command, containing=""):
    try:
        output = subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return next((line for line in output.splitlines() if containing in line), "unknown")


def describe_setup(options):
    cards = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    sources = sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return {
        "Card": "none: a rehearsal under the SIMT shim" if options.rehearse else ", ".join(cards),
        "Commit": options.commit or first_line("git", "describe", "--always", "--dirty"),
        "SHA-256 of csrc/": digest[:16],
        "Driver": first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "nvcc": first_line("nvcc", "--version", containing="release"),
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}",
    }


def report(setup, outcomes):
    lines = ["# GPU check", "", *(f"- {name}: {value}" for name, value in setup.items()), ""]
    lines += ["| Part | Result | Seconds |", "| --- | --- | ---: |"]
    lines += [f"| {part} | {it.verdict} | {it.seconds:.0f} |" for part, it in outcomes.items()]
    for part, outcome in outcomes.items():
        if tail := outcome.output.splitlines()[-REPORTED_LINES:]:
            lines += ["", f"## {part}", "", "```", *tail, "```"]
    return "\n".join(lines) + "\n"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "gpu-check", help="a folder")
    parser.add_argument("--commit", help="for the report, where the copy has no git history")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--rehearse", action="store_true", help="use the SIMT shim, not a GPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; --rehearse needs none")
    return options


def main():
    start, options = time.monotonic(), parse_arguments()
    os.environ["PATH"] = search_path()
    options.out.mkdir(parents=True, exist_ok=True)
    setup, outcomes, path = describe_setup(options), {}, options.out / "report.md"
    for names, seconds in STAGES:
        deadline = start + seconds * options.patience
        with ThreadPoolExecutor(len(names)) as pool:
            parts = [part for part in names if part in options.parts]
            running = {part: pool.submit(run_part, part, deadline, options) for part in parts}
            for part, outcome in running.items():
                outcomes[part] = outcome.result()
                print(f"{part}: {outcomes[part].verdict}", flush=True)
                path.write_text(report(setup, outcomes))
    print(f"The report is {path}, beside each part's whole log.")
    return int(any(outcome.verdict.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
