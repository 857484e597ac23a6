"""A reader who does what a page of the manual says, in the working directory."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest

from hushgrad.cli.app import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]

CODE = ("python", "console", "yaml")
_OUTPUT = ("text", "pycon")  # The reference copies its pycon blocks from doctests, which pytest runs.
_TOOLS = ("python3", "source", "pytest", "ruff", "mkdocs", ".ci/run")  # These are what runs the tests.


def blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(block):
    """Yield the words of each command in a console block."""
    for line in re.split(r"\n|&&", block.replace("\\\n", " ")):
        program, *arguments = shlex.split(line, comments=True)
        yield [program.removeprefix(".venv/bin/"), *arguments]


class Reader:
    """Runs every block of a page in this process. A block that starts with a file's name is saved instead.

    Args:
        capsys: pytest's fixture.
        quick: Settings to add to each command that trains by DP-SGD.
    """

    def __init__(self, capsys, quick=()):
        self.capsys = capsys
        self.quick = quick
        self.names = {"__name__": "__main__"}
        self.said = []

    def follow(self, page):
        """Return what each ``hushgrad`` command and each saved script printed."""
        for language, block in blocks(page):
            if language in _OUTPUT:
                continue
            assert language in CODE, f"{page.name} has a block of {language!r}, which no test can run"
            if named := re.match(r"# (\w+\.(?:py|yaml))\n", block):
                Path(named[1]).write_text(block, "utf-8")
            elif language == "python":
                exec(compile(block, page.name, "exec"), self.names)
                assert "print(" not in block or self.capsys.readouterr().out.strip()
            else:
                assert language == "console", f"{page.name} has YAML with no file name, so nothing reads it"
                for program, *arguments in commands(block.strip()):
                    self._command(program, arguments)
        return self.said

    def _command(self, program, arguments):
        if program == "hushgrad":
            self._hushgrad(arguments)
        elif program == "torchrun":
            self._torchrun(arguments)
        elif program == "python":
            self._python(*arguments)
        elif program == "pip":
            _check_extras(arguments)
        else:
            assert program in _TOOLS, program

    def _hushgrad(self, arguments):
        seed = f"seed={len(self.said)}"
        if arguments[1:2] == ["--resume"]:
            added = []  # The run has its own settings.
        else:
            added = {
                "train": [*self.quick, seed],
                "tune": [*self.quick, seed],
                "audit": ["--count=1000", "seed=1"],
                "pate": ["seed=1", "teachers.count=40"],
            }.get(arguments[0], [])
        given = {word.partition("=")[0] for word in arguments}
        added = [word for word in added if word.partition("=")[0] not in given]
        with pytest.raises(SystemExit) as stop:
            main([*arguments, *added])
        output, error = self.capsys.readouterr()
        assert stop.value.code == 0, f"hushgrad {shlex.join(arguments)}\n{error}"
        self.said.append(output)

    def _torchrun(self, arguments):
        """Have torchrun read its options, and run the command as one rank. Other tests start several."""
        from torch.distributed.run import get_args_parser

        options = get_args_parser().parse_args(arguments)
        if options.module:
            self._command(options.training_script, options.training_script_args)
        else:
            self._python(options.training_script, *options.training_script_args)

    def _python(self, script, *arguments):
        if (ROOT / script).is_file():
            check_flags(ROOT / script, arguments)
            return
        assert not arguments
        runpy.run_path(script, run_name="__main__")
        self.said.append(self.capsys.readouterr().out)


def check_flags(script, arguments):
    """Our own scripts can take hours at the manual's sizes, so other tests run them at small ones."""
    source = script.read_text("utf-8")
    for flag in (word.partition("=")[0] for word in arguments if word.startswith("--")):
        assert f'"{flag}"' in source, f"{script.name} has no {flag}"


def _check_extras(arguments):
    """Installing needs the network. Another test builds the wheel and runs it."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    target = re.fullmatch(r"\.(?:\[(.+)\])?", arguments[-1])
    assert target, f"the manual installs from a clone, and not {arguments[-1]}"
    assert not target[1] or set(target[1].split(",")) <= set(extras)
