"""Run the tests with each declared dependency at the lowest version that pyproject.toml allows.

    python tools/lowest_versions.py [--trl] [--venv DIR] [--keep-torch] [PYTEST ARGUMENTS]

Whatever those bring with them, such as typer's click, is at its newest, as it would be for a user.
TRL needs later versions of a few of them, so the tests that use it have a run of their own, with --trl.
The two runs together are the whole suite.
"""

import argparse
import importlib.metadata
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
# The oracles are pinned, since their later versions do not install beside the oldest NumPy or beside torch.
TEST_TOOLS = [
    "dp-accounting==0.6",
    "opacus==1.6",
    "pandas==2.2.3",
    "build",
    "hatchling",
    "hypothesis",
    "kymatio",
    "pytest",
    "pytest-xdist",
]
RAISED_BY_TRL = {"pyarrow", "tqdm"}  # By datasets, which it brings.
USING_TRL = [
    "dpsgd/integrations/trl.py",
    "dpsgd/integrations/trl_loss.py",
    "tests/docs/test_pages.py",
    "tests/dpsgd/integrations/test_trl.py",
    "tests/hushgrad/tasks/test_chat.py",
]


def lowest_requirements(*, trl: bool) -> dict[str, str]:
    """Return a pin by name for each dependency of the package and of its extras for users."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    by_extra = project["optional-dependencies"]
    extras = by_extra.keys() - ({"dev"} if trl else {"dev", "trl"})
    texts = project["dependencies"] + [text for extra in extras for text in by_extra[extra]]
    lowest: dict[str, Version] = {}
    for requirement in map(Requirement, texts):
        minimums = [Version(clause.version) for clause in requirement.specifier if clause.operator == ">="]
        if not minimums:
            sys.exit(f"{requirement} declares no minimum version; add one to pyproject.toml")
        # Where two extras differ, only the higher minimum suits both.
        lowest[requirement.name] = max([*minimums, lowest.get(requirement.name, Version("0"))])
    # Transformers needs typer-slim, whose later versions need a later typer.
    lowest["typer-slim"] = lowest["typer"]
    pinned = lowest.keys() - RAISED_BY_TRL if trl else lowest.keys()
    return {name: f"{name}=={lowest[name]}" for name in pinned}


def link_installed_torch(python: Path) -> None:
    """Let the new environment see this one's torch, which is gigabytes, and nothing else of it."""
    query = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = Path(subprocess.check_output([python, "-c", query], text=True).strip())
    for name in {file.parts[0] for file in importlib.metadata.files("torch") or ()} - {".."}:
        if not (packages / name).exists():
            (packages / name).symlink_to(Path(sysconfig.get_path("purelib"), name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--venv", type=Path, help="Where to install. By default it is under build/.")
    parser.add_argument("--trl", action="store_true", help="Run the tests that use TRL.")
    parser.add_argument("--keep-torch", action="store_true", help="Use this environment's torch.")
    arguments, for_pytest = parser.parse_known_args()

    folder = arguments.venv or ROOT / "build" / ("lowest-trl" if arguments.trl else "lowest")
    python = folder.absolute() / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    pins = lowest_requirements(trl=arguments.trl)
    if arguments.keep_torch:
        pins["torch"] = "torch==" + importlib.metadata.version("torch")
        link_installed_torch(python)
    wanted = sorted(pins.values())
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--prefer-binary"]
    subprocess.run([*install, *wanted, *TEST_TOOLS, "--editable", ROOT], check=True)
    print("Testing with", ", ".join(wanted), flush=True)
    if arguments.trl:
        for_pytest += ["--override-ini", "testpaths=" + " ".join(USING_TRL)]
    else:
        for_pytest += [f"--ignore={path}" for path in USING_TRL]
    sys.exit(subprocess.run([python, "-m", "pytest", *for_pytest], cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
