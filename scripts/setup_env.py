"""Creates the environment that the Makefile uses. Usage: python3 scripts/setup_env.py FOLDER

This must parse on any Python 3, so that an old one gets a message and not a syntax error.
"""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 13)
PLATFORMS = {("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")}
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def find_problem(version, system, machine, has_ensurepip):
    """One line that names the fix, or None."""
    if not OLDEST_PYTHON <= version <= NEWEST_PYTHON:
        return "warmroute needs Python {}.{} to {}.{}, and this is {}.{}: run make with PYTHON=python3.12".format(
            *(OLDEST_PYTHON + NEWEST_PYTHON + version)
        )
    if (system, machine) not in PLATFORMS:
        return f"Ray and torch have no builds for {system} on {machine}: use Linux, WSL or an Apple-silicon Mac"
    if not has_ensurepip:
        return "this Python lacks ensurepip: on Debian or Ubuntu, run apt install python{}.{}-venv".format(*version)
    return None


def wants_cpu_index(system, has_gpu, pip_settings):
    """On Linux, plain torch brings gigabytes of CUDA. Avoid that, but never override where pip was told to look."""
    has_own_sources = any(name in pip_settings for name in ("index-url", "find-links", "no-index"))
    return system == "Linux" and not has_gpu and not has_own_sources


def main(folder):
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    problem = find_problem(tuple(sys.version_info[:2]), platform.system(), platform.machine(), has_ensurepip)
    if problem:
        sys.exit(problem)

    print(f"Installing warmroute and its dependencies into {folder}. This takes a few minutes, once.", flush=True)
    pip = [os.path.join(folder, "bin", "python"), "-m", "pip", "--disable-pip-version-check"]
    install = [*pip, "install", "--quiet", "--constraint", os.path.join(ROOT, "constraints.txt")]
    try:
        subprocess.check_call([sys.executable, "-m", "venv", folder])
        pip_settings = subprocess.check_output([*pip, "config", "list"]).decode()
        has_gpu = shutil.which("nvidia-smi") is not None
        if wants_cpu_index(platform.system(), has_gpu, pip_settings):
            # Should that index be out of reach, the next step takes torch from the usual one.
            subprocess.call([*install, "--no-deps", "--index-url", TORCH_CPU_INDEX, "torch"])
        subprocess.check_call([*install, "--editable", ROOT + "[dev]"])
    except subprocess.CalledProcessError:
        sys.exit("the installation failed; the lines above say why")


if __name__ == "__main__":
    main(sys.argv[1])
