"""The manual's commands are ones that the program takes, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from hive_mega.cli import parse_arguments
from hive_mega.commands.arguments import read_request
from hive_mega.config import STAGES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {
    r"tools/preprocess_data\.py": "hive-mega preprocess",
    r"pretrain/run_stage(\d)\.py": r"hive-mega train --stage \1",
}


def commands_in(page):
    for block in re.findall(r"```.*?\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        for script, command in SCRIPTS.items():
            block = re.sub(script, command, block)
        for line in re.findall(r"(?:^| )hive-mega (.*)", block.replace("\\\n", " "), re.MULTILINE):
            yield [
                word
                for word in shlex.split(line.rstrip('"') if line.count('"') % 2 else line, True)
                if word != "..."
            ]


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands_in(page)], ids=" ".join)
def test_a_documented_command_is_accepted(words):
    arguments = parse_arguments(words)
    assert arguments.command == words[0]
    if "recipe" in arguments:
        for stage in [arguments.stage] if arguments.stage else STAGES:
            arguments.stage = stage
            read_request(arguments).config()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.is_file(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
