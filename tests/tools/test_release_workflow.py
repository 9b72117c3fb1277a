"""The release workflow's steps that need neither a container engine nor a registry."""

import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.support.deploy_files import DEPLOY, ROOT, output_of, pod_of, render_chart

WORKFLOW = ROOT / ".github" / "workflows" / "release.yaml"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def run_first_script(job, folder, **variables):
    script = next(step["run"] for step in yaml.safe_load(WORKFLOW.read_text())["jobs"][job]["steps"] if "run" in step)
    env = {"REGISTRY": "registry.example/team", "GITHUB_REF_NAME": f"v{VERSION}", **variables}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return output_of("bash", "-e", "-c", script, env=env, cwd=folder)


def test_actionlint_accepts_it(program):
    assert output_of(program("actionlint"), WORKFLOW) == ""


def test_a_release_needs_a_registry_and_the_projects_version(program):
    program("helm")
    assert "0 chart(s) failed" in run_first_script("check", ROOT)
    with pytest.raises(AssertionError, match="variable REGISTRY"):
        run_first_script("check", ROOT, REGISTRY="")
    with pytest.raises(AssertionError, match=f"must be v{VERSION}"):
        run_first_script("check", ROOT, GITHUB_REF_NAME="v0.0.0")


def test_the_packaged_chart_pulls_the_published_images(program, tmp_path):
    helm = program("helm")
    shutil.copytree(DEPLOY / "helm", tmp_path / "deploy" / "helm")
    run_first_script("chart", tmp_path)
    objects = render_chart(helm, {}, tmp_path / "dist" / f"warmroute-{VERSION}.tgz")
    for target in ("router", "worker"):
        (container,) = pod_of(objects["Deployment", target])["containers"]
        assert container["image"] == f"registry.example/team/warmroute-{target}:{VERSION}"
