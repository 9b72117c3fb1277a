"""Tests and measures the engine on a GPU, with generated checkpoints, and writes one report.

It installs and downloads nothing, and ends within eight minutes. The machine needs Python, torch, Triton, transformers
and pytest. If it lacks the project's other packages, fetch them elsewhere and bring the folder along:

    python scripts/gpu_check.py --fetch .wheels     # on a machine with a network
    python scripts/gpu_check.py --wheels .wheels    # on the GPU's machine
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent
LIMIT_SECONDS = 465
BENCHMARK_SECONDS = 170
"""Slow tests must leave this much."""

INTERRUPT_SECONDS = 8
MOST_WHEEL_BYTES = 40 * 2**20
MOST_TEST_PROCESSES = 12

# Transformers comes too, with what it has newly come to need, since an image's own is often older than ours.
BROUGHT = (
    *("accelerate", "click", "execnet", "llguidance", "msgspec", "peft", "psutil", "pytest-timeout", "pytest-xdist"),
    *("transformers", "hf-xet", "httpcore2", "httpx2", "huggingface-hub", "kernels<0.20", "tomlkit", "truststore"),
    "xxhash",
)
PLATFORMS = ("manylinux_2_31", "manylinux_2_28", "manylinux_2_17", "manylinux2014")

# The first needs a download, and the second tests what a GPU never runs.
LEFT_OUT = ("tests/workers/engine/test_real_model.py", "tests/workers/engine/test_cpu_kernels.py")
DESCRIBE = """
import platform, sys, torch, transformers, triton
print("Python", platform.python_version(), *(f"{m.__name__} {m.__version__}" for m in (torch, triton, transformers)))
print("no GPU: the kernels are interpreted" if sys.argv[1] == "cpu" else torch.cuda.get_device_properties(sys.argv[1]))
"""


def fetch(folder: Path, python_version: str, machine: str) -> None:
    if any(folder.glob("*.whl")):
        sys.exit(f"{folder} has wheels already: remove them, or name another folder")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--constraint", str(ROOT / "constraints.txt"), "--python-version", python_version]
    command += [f"--platform={platform}_{machine}" for platform in PLATFORMS]
    if subprocess.call([*command, "--dest", str(folder), *BROUGHT]):
        sys.exit("the download failed; the lines above say why")
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    print(f"{folder} has {size / 2**20:.0f} MiB of wheels")
    if size > MOST_WHEEL_BYTES:
        sys.exit(f"that is more than {MOST_WHEEL_BYTES // 2**20} MiB")


def check_wheels(folder: Path) -> None:
    if not any(folder.glob("*.whl")):
        sys.exit(f"{folder} has no wheels: fill it with --fetch")
    if damaged := next((wheel for wheel in folder.glob("*.whl") if not zipfile.is_zipfile(wheel)), None):
        sys.exit(f"{damaged} is damaged: fetch the wheels again")


def prepare_environment(scratch: Path, wheels: Path | None, device: str) -> dict[str, str]:
    """The wheels are unpacked into `scratch`, and come before what is installed."""
    paths = [ROOT, ROOT / "host", ROOT / "index", ROOT / "proto", ROOT / "workers"]
    if wheels:
        for wheel in wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "site")
        paths.append(scratch / "site")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),
        "TRITON_INTERPRET": "1" if device == "cpu" else "0",
    }


def plan_stages(device: str) -> dict[str, list[str]]:
    processes = min(MOST_TEST_PROCESSES, os.cpu_count() or 1)
    tests = ["-m", "pytest", "tests/tools/kernel", "tests/workers/engine", "--device", device, "--fail-on-skip"]
    tests += [f"--ignore={path}" for path in LEFT_OUT]
    tests += ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "-n", str(processes)]
    return {
        "machine": ["-c", DESCRIBE, device],
        "tests": [*tests, "--dist", "worksteal", "--maxfail", "20"],  # After a device fault, all tests fail.
        "benchmark": ["-m", "benchmarks.gpu", "--device", device],
    }


def run_stage(arguments: list[str], environment: dict[str, str], seconds: float, report: TextIO) -> str:
    """Copies the output to the report and the terminal. Returns the outcome."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    deadline = time.monotonic() + seconds
    # An interrupted pytest still prints the failures so far.
    timers = [
        threading.Timer(seconds, send, [signal.SIGINT]),
        threading.Timer(seconds + INTERRUPT_SECONDS, send, [signal.SIGKILL]),
    ]
    for timer in timers:
        timer.start()
    try:
        for line in process.stdout or ():
            say(line.rstrip("\n"), report)
        status = process.wait()
    finally:
        for timer in timers:
            timer.cancel()
        send(signal.SIGKILL)
    if status == 0:
        return "passed"
    return "OUT OF TIME" if time.monotonic() >= deadline else "FAILED"


def say(line: str, report: TextIO) -> None:
    for file in (sys.stdout, report):
        print(line, file=file, flush=True)


def check(device: str, wheels: Path | None, only: str | None, report: TextIO) -> bool:
    deadline = time.monotonic() + LIMIT_SECONDS
    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        environment = prepare_environment(Path(scratch), wheels, device)
        for name, arguments in plan_stages(device).items():
            if only and name not in ("machine", only):
                continue
            say(f"== {name}", report)
            started = time.monotonic()
            spared = BENCHMARK_SECONDS if name == "tests" and device == "cuda" and not only else 0
            outcome = run_stage(arguments, environment, deadline - started - spared, report)
            outcomes[name] = (outcome, time.monotonic() - started)
            if name == "machine" and outcome != "passed":
                say("This needs torch, Triton, transformers and a GPU. Without a GPU, pass --device cpu.", report)
                break
    say("== summary", report)
    for name, (outcome, seconds) in outcomes.items():
        say(f"{name}: {outcome}, {seconds:.0f} s", report)
    return all(outcome == "passed" for outcome, _ in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses without a GPU")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), help="default: %(default)s")
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="use the wheels that --fetch left there")
    parser.add_argument("--fetch", type=Path, metavar="FOLDER", help="only download the wheels")
    parser.add_argument("--for-python", default="3.12", help="with --fetch; default: %(default)s")
    parser.add_argument("--for-machine", default="x86_64", help="with --fetch; default: %(default)s")
    options = parser.parse_args()
    if options.fetch:
        fetch(options.fetch, options.for_python, options.for_machine)
        return
    if options.wheels:
        check_wheels(options.wheels)
    try:
        report = options.report.open("w", encoding="utf-8")
    except OSError as error:
        sys.exit(f"cannot write the report: {error}")
    with report:
        has_passed = check(options.device, options.wheels, options.only, report)
    print(f"The report is in {options.report}.")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
