"""All the code in the manual runs, and what the manual names exists."""

import ast
import re

import pytest

from hushgrad.config.loading import KEYS, PATE_KEYS
from tests.manual import DOCS, PAGES, ROOT, Reader, blocks, check_flags

TESTS = {path: path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py")}
PACKAGES = ("accountants", "dpsgd", "hushgrad", "pate")
FOLDERS = (*PACKAGES, "benchmarks", "configs", "scripts", "tests", "tools")
SOURCES = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def write_chats(here, monkeypatch):
    from tests.hushgrad.tasks.tiny_language_models import said, save_llama, write_rows

    save_llama(here / "HuggingFaceTB/SmolLM2-135M-Instruct")  # A tiny one, in place of the download.
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", here / "cache")
    chat = [said("user", "my parcel is late"), said("assistant", "we are sorry")]
    write_rows(here / "chats.jsonl", [{"messages": chat, "customer": i} for i in range(64)])


# What a page takes for granted that its reader has.
READERS_FILES = {"frameworks.md": write_chats}


def has_a_test_of_its_own(page):
    """A page that needs the reader's files or a model is followed by a test that makes them."""
    call = f'follow_guide("{page.name}"' if page.parent.name == "how-to" else f'TUTORIALS / "{page.name}"'
    return any(call in source for source in TESTS.values())


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if any(language not in ("text", "pycon") for language, _ in blocks(page))
        and not has_a_test_of_its_own(page)
    ],
    ids=name_of,
)
def test_the_code_runs(page, here, capsys, monkeypatch):
    if page.name in READERS_FILES:
        READERS_FILES[page.name](here, monkeypatch)
    Reader(capsys, quick=["training.epochs=1"]).follow(page)


@pytest.mark.parametrize(
    "block",
    ["console\nhushgrad train digits --no-such-flag", "py\n1", "console\npip install x"],
)
def test_the_reader_notices_a_wrong_block(block, here, capsys):
    (here / "page.md").write_text(f"```{block}\n```")
    with pytest.raises(AssertionError):
        Reader(capsys).follow(here / "page.md")


def test_no_command_passes_for_output():
    """A text block is not run. The generated usage lines are the only commands that belong in one."""
    commands = [
        (page.name, line)
        for page in PAGES
        for language, block in blocks(page)
        if language == "text" and page.name != "commands.md"
        for line in re.findall(r"^(?:python3?|torchrun|pip|hushgrad) \S.*", block, re.MULTILINE)
    ]
    assert commands == []


def test_the_scripts_that_sentences_name_have_their_flags():
    for page in PAGES:
        for command in re.findall(r"`python ((?:benchmarks|scripts|tools)/[^`]+)`", page.read_text("utf-8")):
            script, *arguments = command.split()
            check_flags(ROOT / script, arguments)


def test_the_files_that_are_named_exist():
    missing = []
    for page in PAGES:
        for name in re.findall(r"`([\w/]+(?:\.py|/))`", page.read_text("utf-8")):
            if name.split("/")[0] in FOLDERS:
                exists = (ROOT / name).exists()
            else:
                is_test = name.rpartition("/")[2].startswith("test_")
                exists = not is_test or any(path.match(name) for path in TESTS)
            if not exists:
                missing.append((page.name, name))
    assert missing == []


def test_the_config_keys_that_are_named_exist():
    keys = {*KEYS, *PATE_KEYS}
    # Fields of report.json, and members of Python objects, that look like keys.
    others = {"privacy.units_kind"}
    pattern = r"`((?:data|privacy|training|features|teachers|aggregator)\.(?!json|py)[a-z_]+)[=`]"
    named = {
        (page.name, key)
        for page in PAGES
        if page.parent.name != "api" and page.name != "formats.md"
        for key in re.findall(pattern, page.read_text("utf-8"))
    }
    assert sorted((page, key) for page, key in named if key not in keys | others) == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=name_of)
def test_the_links_outside_the_site(page):
    """MkDocs checks the links of the pages under docs/."""
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (ROOT / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", (ROOT / target).read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_common_errors_are_in_the_code():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    texts = "\0".join(node.value for node in nodes if isinstance(getattr(node, "value", None), str))
    messages = re.findall(r"^\| `(.+?)` \|", (DOCS / "reference/errors.md").read_text("utf-8"), re.MULTILINE)
    assert len(messages) > 20
    assert [part for message in messages for part in message.split("...") if part not in texts] == []
