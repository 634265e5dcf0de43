"""Installed outside the checkout, with nothing but its runtime dependencies, the package runs the README's examples."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
SCRIPT = """
import lightning_dopt

print("\\ntrained", trainer.global_step, lightning_dopt.__file__)
try:
    import lightning_dopt.plotting
except ModuleNotFoundError as error:
    print(error)
"""


def link_dependencies(requirements, site, extras=("",), seen=None):
    """Make the installed distributions that `requirements` lead to, and no others, visible in `site`."""
    seen = set() if seen is None else seen
    for requirement in map(Requirement, requirements or ()):
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        if key in seen or (requirement.marker and not any(requirement.marker.evaluate({"extra": e}) for e in extras)):
            continue
        seen.add(key)
        distribution = importlib.metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
        link_dependencies(distribution.requires, site, ("", *requirement.extras), seen)


def files_in(folder):
    return {
        str(path.relative_to(folder)) for path in (folder / "lightning_dopt").rglob("*.py*") if path.suffix != ".pyc"
    }


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_wheel_and_a_git_url_give_the_same_package_which_runs_the_readme(tmp_path):
    source, site, from_git = tmp_path / "source", tmp_path / "site", tmp_path / "from_git"
    shutil.copytree(ROOT / "lightning_dopt", source / "lightning_dopt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*PIP, "install", *offline, "--target", from_git, f"git+{source.as_uri()}"], check=True)
    subprocess.run([*PIP, "wheel", *offline, "--wheel-dir", "dist", source], check=True)
    [wheel] = Path("dist").glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert files_in(site) == files_in(from_git) == files_in(ROOT)
    assert (site / "lightning_dopt/py.typed").exists()

    [installed] = importlib.metadata.distributions(path=[str(site)])
    link_dependencies(installed.requires, site)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    script = "\n".join([f"import sys; sys.path.append({str(site)!r})", *examples, SCRIPT])
    done = subprocess.run([sys.executable, "-I", "-S", "-c", script], capture_output=True, text=True)
    assert f"trained 1000 {site}" in done.stdout, done.stderr
    assert re.search(r"Accuracy: 9\d%", done.stdout)
    assert "[plots]" in done.stdout
