"""The page, in headless Chromium."""

import dataclasses
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from engine.report.page import render_page
from engine.saved_plan import MethodAnswers, SavedPlan, read_saved_plan
from tests.commands.support import POLICY, ROOT, run

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs chromium on PATH")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def open_page():
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(offline=True), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        yield lambda path: page.goto(path.as_uri()) and page
        assert problems == []


def names(page):
    return page.locator("#nodes tbody td:first-child").all_text_contents()


def test_search_filters_and_explanations(open_page, tmp_path):
    run("report", POLICY, "--rules", "ios18", "-o", tmp_path / "report.html")
    page = open_page(tmp_path / "report.html")
    assert page.locator("#run b").all_text_contents() == ["CPU", "Core ML 0", "CPU", "Core ML 1"]
    assert page.locator("#run code").all_text_contents() == ["8-bit-input", "index-put-beside-slice"]
    for field, value, wanted in [
        ("verdict", "repair", "aten_gelu_default"),
        ("rule", "index-put-beside-slice", "aten_index_put_default"),
        ("module", "head", "aten_linear_default"),
    ]:
        page.select_option(f"#{field}", value)
        assert names(page) == [wanted]
        page.click("text=Clear")
    page.fill("#search", "GELU")
    page.click("#nodes tbody tr")
    assert page.text_content("#explanation") == run(
        "explain", "gelu", "--model", POLICY, "--rules", "ios18"
    ).stdout.rstrip("\n")
    page.click("#run button >> nth=2")
    assert names(page) == ["aten_index_put_default"]
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_ten_thousand_nodes_with_markup_in_their_names(open_page, tmp_path):
    plan, markup = (
        read_saved_plan(ROOT / "tests/commands/snapshots/check.json").plans[0],
        "</script><img src=x><b id=made>",
    )
    plan.nodes += [
        dataclasses.replace(plan.nodes[-1], name=f"n{i}{markup}", module=f"{markup}.{i // 50}", code=markup)
        for i in range(10_000)
    ]
    (tmp_path / "big.html").write_text(render_page(SavedPlan(markup, {}, [MethodAnswers(plan, {}, None)])))
    page = open_page(tmp_path / "big.html")
    assert len(names(page)) < 1000
    page.fill("#search", "n9999<")
    page.click("#nodes tbody tr")
    assert names(page) == [f"n9999{markup}"] and markup in page.text_content("#explanation")
    assert page.text_content("h1") == markup and page.locator("#made, img").count() == 0
