"""Installs the package as users do. Its dependencies come from the environment that runs the tests."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.commands import Command

ROOT = Path(__file__).parents[2]


def test_an_install_from_a_git_url_runs_the_demo_outside_the_checkout(program, tmp_path):
    git, source, environment = program("git"), tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run([git, *command], cwd=source, check=True, capture_output=True)

    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--quiet",
        "--no-deps",
        f"git+{source.as_uri()}",
    ]
    subprocess.run(install, check=True, capture_output=True)  # pip builds a wheel, and installs that.
    shutil.rmtree(source)
    # A folder named in a .pth file is searched, but its own .pth files, which lead to the checkout, are not read.
    (next(environment.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = [python, "-c", "import warmroute_index; print(warmroute_index.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(environment))
    with Command("demo", program=(environment / "bin" / "warmroute",), cwd=tmp_path) as demo:
        assert demo.wait() == 0, demo.stderr
        assert "times as fast" in demo.stdout
