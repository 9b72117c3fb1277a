import subprocess
import sys
from pathlib import Path

import pytest

from scripts.setup_env import find_problem, wants_cpu_index


def test_a_python_without_ensurepip_gets_one_line_with_the_fix(tmp_path):
    script = Path(__file__).parents[1] / "scripts" / "setup_env.py"
    program = "import runpy, sys; sys.modules['ensurepip'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", program, script, tmp_path / "venv"], capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1
    assert f"apt install python3.{sys.version_info.minor}-venv" in line
    assert not (tmp_path / "venv").exists()


def test_python_and_the_platform_are_checked():
    assert find_problem((3, 12), "Darwin", "arm64", True) is None
    assert "this is 3.9" in find_problem((3, 9), "Linux", "x86_64", True)
    assert "Darwin on x86_64" in find_problem((3, 12), "Darwin", "x86_64", True)


@pytest.mark.parametrize(
    ("system", "has_gpu", "pip_settings", "expected"),
    [
        ("Linux", False, "global.timeout='9'", True),
        ("Linux", True, "", False),
        ("Darwin", False, "", False),
        ("Linux", False, "global.index-url='x'", False),
        ("Linux", False, "global.extra-index-url='x'", False),
        ("Linux", False, ":env:.find-links='x'", False),
    ],
)
def test_the_cpu_index_is_used_only_where_nothing_else_was_asked_for(system, has_gpu, pip_settings, expected):
    assert wants_cpu_index(system, has_gpu, pip_settings) is expected
