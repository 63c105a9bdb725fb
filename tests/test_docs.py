"""The hand-written pages agree with the files that they name."""

import re

import yaml

import engine
from tests.cli.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_reaches_its_file_and_heading():
    headings, broken = {page: anchors(page) for page in PAGES}, []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", re.sub("`.*?`", "", prose(page))):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in headings.get(target, [anchor])):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readmes_rule_is_the_bundled_one():
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (shown,) = yaml.safe_load(text)
    assert engine.load_rules()[shown["id"]].spec.model_dump(include=set(shown)) == shown
