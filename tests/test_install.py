"""The package as users get it: built, installed outside the checkout, and run from there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(package):
    found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in found}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The working tree, committed to a repository of its own, so that ignore rules apply."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot")
    return folder


def wheel(project):
    run(sys.executable, "-m", "build", "--no-isolation", project)  # by way of the source archive
    return next(project.glob("dist/*.whl"))


def git_url(project):
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_is_whole_and_trains(source, project, llama, tmp_path):
    site = tmp_path / "site"
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, source(project))
    assert files(site / "truetune") == files(project / "src" / "truetune")

    # The checkout's own package can be imported too, so mark the copy to see that it ran.
    with (site / "truetune" / "__init__.py").open("a") as file:
        file.write("\nprint('the installed copy')\n")
    rows = [{"prompt": f"Double {n}.", "answer": str(2 * n)} for n in range(16)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    call = (site / "bin" / "truetune", "train", llama, "rows.json", "--steps", "3", "--out", "run")
    output = run(*call, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})

    assert "the installed copy" in output
    assert (tmp_path / "run" / "model" / "adapter_model.safetensors").is_file()
