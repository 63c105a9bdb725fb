"""The page, in headless Chromium."""

import dataclasses
import os
import re
import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright

from engine import RulesPartitioner
from engine.driver.pipeline.lowering import Lowering
from engine.graph.planning.records import FLOAT16_RANGE, Evidence, Finding
from engine.reports.page.document import render_page
from engine.reports.saved_plan import MethodAnswers, SavedPlan, read_saved_plan
from examples import decoder
from tests.cli.conftest import saved  # noqa: F401
from tests.cli.support import ROOT, run, run_json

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
# Seven delegates, with next to no work between them. The last one outgrows float16.
LAYERS = """
import torch
class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, width, bias=False) for width in [512] * 6 + [1024])
        self.layers[-1].weight.data *= 1e5
    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(x).neg()
        x = torch.nn.functional.layer_norm(self.layers[-1](x / x.abs().amax()), [1024])
        return x.cumsum(1).sin()
def build():
    torch.manual_seed(0)
    return Layers(), (torch.randn(4, 512),)
"""
RULES = """
rules:
  - {id: a-rule-with-a-rather-long-name, summary: kept outside, ops: [aten.neg], verdict: cpu}
  - {id: wide-sine, summary: kept wide, ops: [aten.sin], verdict: float32}
  - id: no-running-sums
    summary: not there
    scope: mil
    ops: [mil.cumsum]
    verdict: not_ane
    help: Write it as a product.
    evidence: [{grade: reported, source: "https://example.org/a?b=<c>"}, {grade: reported, source: "javascript:0"}]
"""
# The kernel in the middle is too wide for the Neural Engine.
CONVOLUTIONS = """
import torch
def build():
    layers = [torch.nn.Conv2d(64, 64, kernel) for kernel in (3, 3, (1, 16), 3, 3)]
    return torch.nn.Sequential(*layers), (torch.randn(1, 64, 64, 64),)
"""
# Two residual streams that outgrow float16 by different factors, and a head that is tied to the first layer. The
# middle layer's weight has scales by block, and the others' by channel.
COMPRESSED = """
import torch
class Streams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.a_layer_with_a_long_name_of_many_words, self.third, self.head = (
            torch.nn.Linear(*sizes, bias=False) for sizes in [(512, 512), (512, 256), (256, 512), (512, 512)]
        )
        self.head.weight = self.first.weight
    def forward(self, x):
        x = torch.nn.functional.layer_norm(self.first(x).tanh() * 9e3 + x * 2e3, [512])
        x = self.third(self.a_layer_with_a_long_name_of_many_words(x)).tanh()
        return self.head(torch.nn.functional.layer_norm(x * 5e4 + x.relu() * 6e4, [512]))
def build():
    torch.manual_seed(0)
    return Streams(), (torch.randn(256, 512),)
"""
BLOCKS = "rules: [{id: blocks, summary: s, modules: [a_layer_*], verdict: repair, weights: int4}]"
PHONE = {"width": 360, "height": 640}


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one takes longer than most of them do."""
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(offline=True), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        yield page, problems


@pytest.fixture
def open_page(tab):
    page, problems = tab
    problems.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    yield lambda path: page.goto(path.as_uri()) and page
    assert problems == []


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    (folder / "model.py").write_text(LAYERS)
    (folder / "rules.yaml").write_text(RULES)
    run("check", f"{folder}/model.py:build", "--rules", folder / "rules.yaml", "--fix", "--plan", folder / "plan.json")
    run("report", folder / "plan.json", "-o", folder / "page.html")
    return folder / "page.html"


@pytest.fixture(scope="module")
def two_methods(tmp_path_factory):
    """A prefill of two delegates, the second of which reads the first op of the first, and a decode of one."""
    folder = tmp_path_factory.mktemp("methods")
    programs = {"prefill": decoder.export(8, layers=1), "decode": decoder.export(1, layers=1)}
    rules = folder / "rules.yaml"
    rules.write_text("rules: [{id: attention-warning, summary: s, ops: [scaled_dot_product_attention], verdict: warn}]")
    answers = Lowering(programs, RulesPartitioner(["ios18", rules], trial=False)).answers("decoder", {})
    (folder / "page.html").write_text(render_page(answers))
    return folder / "page.html"


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    (folder / "model.py").write_text(COMPRESSED)
    (folder / "rules.yaml").write_text(BLOCKS)
    flags = ["--rules", folder / "rules.yaml", "--weights", "int4-by-channel", "--no-trial", "--ignore", "ane-sums"]
    run("report", f"{folder}/model.py:build", "--rules", "ios18", *flags, "-o", folder / "page.html")
    return folder / "page.html"


@pytest.fixture
def page_of(open_page, tmp_path):
    def show(*plans, title="model"):
        methods = [MethodAnswers(plan, {}, None) for plan in plans]
        (tmp_path / "page.html").write_text(render_page(SavedPlan(title, {}, methods)))
        return open_page(tmp_path / "page.html")

    return show


def policy_plan():
    return read_saved_plan(ROOT / "tests/released/316a3a8/plan.json").plans[0]


def explained(page):
    return page.text_content("#explanation").split()[0]


def opened(page):
    """The verdict and the rule of the marked finding, which must be the first and must be in sight."""
    text, marked, top = page.evaluate(
        """() => {
            const line = document.querySelector('#explanation .opened');
            return [explanation.textContent, line.textContent, line.getBoundingClientRect().top];
        }"""
    )
    assert marked == re.search(r"^ +(cpu|warn|not_ane|float32|repair): .*\n", text, re.MULTILINE)[0]
    assert 0 <= top < page.viewport_size["height"] - 20
    return " ".join(marked.replace(",", "").split()[:2])


def scrolled(page):
    return page.evaluate("scrollY")


def widths(page, selector):
    return page.eval_on_selector_all(selector, "found => found.map(each => each.getBoundingClientRect().width)")


def is_in_view(page, selector):
    box = page.locator(selector).bounding_box()
    return 0 <= box["y"] < page.viewport_size["height"] - 20


def names(page):
    return page.locator("#nodes tbody td:first-child").all_text_contents()


def test_search_filters_and_explanations(open_page, saved, tmp_path):  # noqa: F811
    run("report", saved, "-o", tmp_path / "report.html")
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
    assert page.text_content("#explanation") == run("explain", "gelu", "--model", saved).stdout.rstrip("\n")
    page.click("#quiet summary")
    page.wait_for_selector("#quiet :text('complex-operand: false that')")
    page.click("#run button >> nth=2")
    assert names(page) == ["aten_index_put_default"]
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_list_is_one_tab_stop_and_the_arrow_keys_move_in_it(page_of):
    page = page_of(policy_plan())
    listed = names(page)
    page.click("#nodes tbody tr >> nth=0")
    for key, position in [
        ("ArrowUp", 0),
        ("ArrowDown", 1),
        ("PageDown", 11),
        ("End", 12),
        ("ArrowUp", 11),
        ("Home", 0),
    ]:
        page.keyboard.press(key)
        assert explained(page) == page.text_content(":focus td") == listed[position]
    page.evaluate("taken = []; addEventListener('keydown', event => event.defaultPrevented && taken.push(event.key))")
    for key in ("Control+f", "Control+End", "a", "Escape", "Shift+Tab"):
        page.keyboard.press(key)
    assert page.evaluate("taken") == [] and page.text_content(":focus") == "Clear"
    page.keyboard.press("Tab")
    assert page.text_content(":focus td") == listed[0]
    page.keyboard.press("Tab")
    assert page.locator("#nodes :focus").count() == 0


def test_the_picture_is_worked_from_the_keyboard(page_of):
    page = page_of(policy_plan())
    for key in ("Tab", "Tab", "ArrowRight", "ArrowRight", "ArrowRight", "Enter", "ArrowDown"):
        page.keyboard.press(key)
    assert names(page) == ["aten_mean_dim", "aten_linear_default"] and explained(page) == "aten_linear_default"


@pytest.mark.parametrize("window", [1400, PHONE["width"]])
def test_widths_follow_the_work_and_the_run_fits(open_page, layers, window):
    page = open_page(layers)
    page.set_viewport_size({"width": window, "height": 700})
    (whole,), delegates, outside = (widths(page, f"#run {part}") for part in (".bar", ".on-coreml", ".on-cpu"))
    assert [width / whole for width in delegates] == pytest.approx([1 / 8] * 6 + [2 / 8], abs=0.01)
    assert len(outside) == 6 and min(outside) >= 1 and sum(outside) < 0.025 * whole
    assert sum(delegates + outside) == pytest.approx(whole, abs=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= window


def test_each_method_has_its_own_bar_and_causes_are_listed_once(page_of):
    small = dataclasses.replace(policy_plan(), method="decode")
    small.nodes = [dataclasses.replace(node, flops=0) for node in small.nodes]
    page = page_of(policy_plan(), small)
    assert sum(widths(page, ".bar:last-child button")) == pytest.approx(widths(page, ".bar")[0], abs=1)
    page.click("#causes [data-rule=gelu-tanh]")
    assert names(page) == ["forward/aten_gelu_default", "decode/aten_gelu_default"]
    assert page.text_content("#causes li:has([data-rule=gelu-tanh]) .count") == "2 ops"


def test_the_explanation_and_the_fields_always_agree_with_the_list(page_of):
    page = page_of(policy_plan())
    page.click("#search")
    page.keyboard.type("conv")
    assert [explained(page)] == names(page) == ["aten_conv2d_default"]
    page.keyboard.type("olvulus")
    assert names(page) == [] and page.text_content("#explanation") == "No node matches the filters."
    page.click("#run button >> nth=3")
    assert page.text_content("#block :checked") == "4. Core ML 1" and page.input_value("#search") == ""
    page.select_option("#block", "")
    assert len(names(page)) == 13 and page.locator("[aria-pressed=true]").count() == 0


def test_back_and_reload_bring_the_view_back(page_of):
    page = page_of(policy_plan())
    page.select_option("#verdict", "cpu")
    page.fill("#search", "copy")
    page.click("#nodes tbody tr >> nth=1")
    view = names(page), explained(page)
    assert len(view[0]) == 2
    for leave in (lambda: page.goto("about:blank"), lambda: page.click("#run button >> nth=1")):
        leave()
        page.go_back()
        assert (names(page), explained(page)) == view and page.input_value("#search") == "copy"
    page.reload()
    assert (names(page), explained(page)) == view and page.input_value("#verdict") == "cpu"


def test_a_link_opens_the_cause_and_not_its_side_effect(page_of):
    plan = policy_plan()
    effect, cause = plan.nodes[:2]
    cause.findings = [Finding("the-cause", None, "cpu", "at fault")]
    effect.findings = [Finding("follows", None, "cpu", "its reader is outside", cause=cause.name)]
    page = page_of(plan)
    for link in ("#causes [data-rule=the-cause]", "#run button >> nth=0"):
        page.click(link)
        assert names(page) == [effect.name, cause.name] and explained(page) == cause.name


def test_neural_engine_findings_have_help_links_and_a_filter(open_page, layers):
    page = open_page(layers)
    entry = page.locator("#neural-engine li:has([data-rule=no-running-sums])")
    assert "Write it as a product." in entry.text_content()
    entry.locator("button").click()
    assert names(page) == ["aten_cumsum_default"] and "Write it as a product." in page.text_content("#explanation")
    assert entry.locator("a").get_attribute("href") == "https://example.org/a?b=<c>"
    assert page.locator("#explanation a[href*='example.org']").count() == 1
    assert page.locator("a:not([href^='https://'])").count() == 0


def test_every_count_is_that_of_the_rows_behind_its_link(open_page, layers):
    page = open_page(layers)
    clicked = page.eval_on_selector_all(
        ".link:not(#weights *, #details *)",
        """all => all.map(link => {
            link.click();
            return [(link.closest('.head') ?? link).textContent, nodes.tBodies[0].rows.length];
        })""",
    )
    assert len(clicked) > 20
    for beside, count in clicked:
        assert re.search(r"(\d+) ops?\b", beside)[1] == str(count), beside


def test_float16_fixes_are_marked_where_they_are(open_page, layers):
    page = open_page(layers)
    last = page.locator("#run button").last
    assert page.locator("#run .float16 i").count() == last.locator(".rescaled, .float32").count() == 2
    scaled, wide = (last.locator(kind).bounding_box() for kind in (".rescaled", ".float32"))
    assert scaled["width"] > 0.9 * last.bounding_box()["width"] and wide["x"] > scaled["x"] and wide["width"] >= 3
    page.click("[data-float16=rescaled]")
    assert names(page) == ["aten_linear_default_6", "aten_layer_norm_default"]


def test_the_estimated_device_is_drawn_where_the_work_is(open_page, tmp_path):
    (tmp_path / "model.py").write_text(CONVOLUTIONS)
    model = f"{tmp_path}/model.py:build"
    run("check", model, "--chip", "M4", "--plan", tmp_path / "plan.json")
    run("report", tmp_path / "plan.json", "-o", tmp_path / "page.html")
    estimate = run_json("ane", tmp_path / "plan.json")["summary"]["estimated_share"]
    page = open_page(tmp_path / "page.html")
    (whole,), chosen, (other,) = (widths(page, f"#run {part}") for part in (".devices", "i.ane", "i.cpu"))
    assert len(chosen) == 2 and 0.5 < estimate < 0.9
    assert (sum(chosen) / whole, other / whole) == pytest.approx((estimate, 1 - estimate), abs=0.01)
    assert "estimated for an M4" in page.text_content("#device-key")
    assert "adds about" in page.text_content("#neural-engine li:has([data-rule=ane-conv-kernel])")
    page.click("[data-device=cpu]")
    assert names(page) == ["aten_conv2d_default_2"]


def test_a_phone(open_page, layers):
    page = open_page(layers)
    page.set_viewport_size(PHONE)
    assert not is_in_view(page, "#nodes")
    page.click("#run button >> nth=0")
    assert is_in_view(page, "#nodes .chosen")
    assert min(widths(page, "#nodes td:first-child, .entries p:not(details *)")) > 0.75 * PHONE["width"]
    assert page.eval_on_selector_all(".scroll", "all => all.every(box => box.scrollWidth <= box.clientWidth)")
    page.click("#nodes .chosen")
    assert is_in_view(page, "#explanation")


def test_a_finding_opens_that_rule_on_the_node_that_it_describes(open_page, two_methods):
    page = open_page(two_methods)
    entries = page.locator(".columns li:has(.head .link):not(:has(.edge, .variant))").all()
    assert len(entries) >= 8
    for entry in entries:
        verdict, rule, reason = entry.evaluate(
            """entry => {
                const link = entry.querySelector('.head .link');
                link.click();
                return [link.dataset.verdict, link.dataset.rule, entry.querySelector('p:not(.key)').textContent];
            }"""
        )
        assert opened(page) == f"{verdict}: {rule}"
        assert reason.strip() in page.text_content("#explanation .opened >> nth=1").replace("`", "")
    page.click("[data-rule=infinite-mask]")
    page.click("#nodes tbody tr >> nth=1")
    assert opened(page) == "repair: infinite-mask"
    page.click("#nodes .chosen .tag.warn")
    assert opened(page).startswith("warn: ")


def rescaled_plan():
    """The convolution peaks, and the ops on either side of it are scaled along."""
    plan = policy_plan()
    before, peak, after = [node for node in plan.nodes if node.partition == 0][:3]
    for node in (before, peak, after):
        node.flops, draft = 1_000_000, {"scale": 0.5} if node is peak else None
        reason = "it peaks" if draft else "it follows"
        node.findings += [
            Finding("other", None, "repair", "not this"),
            Finding(FLOAT16_RANGE, None, "repair", reason, draft=draft, cause=None if draft else peak.name),
        ]
    return plan, [before.name, peak.name, after.name]


def test_a_rescale_lists_every_op_and_opens_at_its_peak(page_of):
    plan, touched = rescaled_plan()
    page = page_of(plan)
    assert page.text_content("[data-float16=rescaled]") == "rescaled: 3 ops"
    assert "it peaks" in page.text_content("#causes li >> nth=2")
    for link in ("[data-float16=rescaled]", f"[data-rule={FLOAT16_RANGE}]"):
        page.click(link)
        assert (names(page), explained(page), opened(page)) == (touched, touched[1], f"repair: {FLOAT16_RANGE}")


def test_a_float16_mark_opens_the_node_under_the_pointer(page_of, open_page, layers):
    plan, touched = rescaled_plan()
    page = page_of(plan)
    (width,) = widths(page, "#run .rescaled")
    for name, along in zip(touched, (0.1, 0.5, 0.9), strict=True):
        page.click("#run .rescaled", position={"x": along * width, "y": 5})
        assert (explained(page), opened(page)) == (name, f"repair: {FLOAT16_RANGE}")
    open_page(layers).click("#run .float32")
    assert (explained(page), opened(page)) == ("aten_sin_default", "float32: wide-sine")


def test_every_row_has_a_device_and_an_eligible_op_says_why_it_stays(open_page, two_methods):
    page = open_page(two_methods)
    cells = page.locator("#nodes td:last-child").all_text_contents()
    assert {re.match("CPU or GPU|outside Core ML|no op of its own|", cell)[0] for cell in cells} == {
        "CPU or GPU",
        "outside Core ML",
        "no op of its own",
    }
    page.click("[data-device=merged]")
    assert "no op of its own" in page.text_content("#explanation")
    page.click("[data-ane=eligible]")
    page.fill("#search", "linear prefill")
    assert "not worth a switch" in page.text_content("#nodes .chosen")
    why = (
        r"why on the CPU: it is one of \d+ ops in a row after .*ane-.*would save about ([\d.]+) ms.* costs ([\d.]+) ms"
    )
    saving, cost = map(float, re.search(why, page.text_content("#explanation")).groups())
    assert 0 < saving < cost


def test_no_hand_over_is_expected_where_nothing_goes_to_the_neural_engine(open_page, two_methods):
    page = open_page(two_methods)
    assert page.locator(".figures div:nth-of-type(4) b").all_text_contents() == ["0%", "0%"]
    assert page.locator(".hand-overs").all_text_contents() == [
        "prefill: 0 hand-overs expected",
        "decode: 0 hand-overs expected",
    ]


def test_each_method_has_its_own_figures_and_a_filter(open_page, two_methods):
    page = open_page(two_methods)
    assert page.locator(".figures div:nth-of-type(1) b").all_text_contents() == ["2", "1"]
    everything = names(page)
    page.select_option("#method", "decode")
    assert names(page) == [name for name in everything if name.startswith("decode/")] != []
    page.click(".figures [data-method=prefill]")
    assert names(page) == [name for name in everything if name.startswith("prefill/")] != []
    page.click("[data-method=decode][data-rule=rms-norm]")
    assert names(page) == ["decode/aten_rms_norm_default", "decode/aten_rms_norm_default_1"]


def test_a_later_delegate_keeps_the_findings_of_its_guards(open_page, two_methods):
    page = open_page(two_methods)
    page.click("#causes [data-rule=fused-attention]")
    assert names(page) == [f"{method}/aten_scaled_dot_product_attention_default" for method in ("prefill", "decode")]


@pytest.mark.parametrize("window", [{"width": 1280, "height": 500}, PHONE])
def test_back_returns_to_where_the_page_was(open_page, layers, window):
    page = open_page(layers)
    page.set_viewport_size(window)
    page.evaluate("scrollTo(0, 40)")
    block = page.locator("#run button").first
    block.hover()  # A block below the first screen is scrolled to now, and not by the click.
    before = scrolled(page)
    block.click()
    assert scrolled(page) > before + 200
    page.go_back()
    page.wait_for_function(f"scrollY === {before}", timeout=5000)


@pytest.mark.parametrize("window", [{"width": 1280, "height": 720}, PHONE])
def test_typing_in_the_search_box_does_not_move_the_page(open_page, layers, window):
    page = open_page(layers)
    page.set_viewport_size(window)
    page.evaluate("search.focus(), search.scrollIntoView()")
    before = scrolled(page)
    for key in ("s", "i", "n", "q", "Backspace"):
        page.keyboard.press(key)
        assert scrolled(page) == before > 0
    assert names(page)


def test_search_finds_the_text_of_a_source_line(page_of):
    page = page_of(policy_plan())
    page.fill("#search", "self.memory[:, slots] = tokens")
    assert names(page) == ["aten_view_copy_default_1", "aten_index_put_default"]


def test_a_line_number_is_never_split(page_of):
    plan = policy_plan()
    plan.nodes = [
        dataclasses.replace(plan.nodes[0], name=f"n{n}", module="", source=f"folder/{'m' * n}.py:123456")
        for n in range(20, 60, 3)
    ]
    page = page_of(plan)
    page.set_viewport_size(PHONE)
    lines_taken = page.evaluate(
        """[...document.querySelectorAll('#nodes tbody tr')].flatMap(row => {
            row.click();
            return [row, explanation].map(holder => {
                const texts = document.createTreeWalker(holder, NodeFilter.SHOW_TEXT), range = new Range();
                while (!texts.nextNode().data.includes(':123456'));
                const start = texts.currentNode.data.indexOf(':123456');
                range.setStart(texts.currentNode, start), range.setEnd(texts.currentNode, start + 7);
                return range.getClientRects().length;
            });
        })"""
    )
    assert lines_taken == [1] * 2 * len(plan.nodes)


def test_on_a_phone_a_tapped_split_shows_its_explanation(open_page, layers):
    page = open_page(layers)
    page.set_viewport_size(PHONE)
    for split in ("#run .on-cpu", "#steps button:has(.on-cpu) >> nth=1", "#causes .link"):
        page.locator(split).first.dispatch_event("click")
        assert opened(page) == "cpu: a-rule-with-a-rather-long-name" and is_in_view(page, "#nodes .chosen")
        page.evaluate("scrollTo(0, 0)")


def weight_rows(page):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim().replace(/\\s+/g, ' ')))"
    return page.eval_on_selector_all("#weights tbody tr", cells)


def test_weights_are_sorted_by_any_column_and_open_their_nodes(open_page, layers):
    page = open_page(layers)
    assert page.text_content("#weights .format").startswith("float16: 7 weights, 4.2 MB.")
    page.click("#weights summary")
    largest = ["layers.6", "float16 1024 \N{MULTIPLICATION SIGN} 512", "1,048,576"]
    assert len(weight_rows(page)) == 7 and weight_rows(page)[0] == largest
    page.click("[data-sort=bytes]")
    assert weight_rows(page)[-1] == largest
    for order in (range(7), reversed(range(7))):
        page.click("[data-sort=name]")
        assert [row[0] for row in weight_rows(page)] == [f"layers.{n}" for n in order]
    assert page.eval_on_selector("#weights td:last-child", "cell => getComputedStyle(cell).cursor") == "auto"
    page.click("#weights td .link")
    assert explained(page) == "aten_linear_default_6" and is_in_view(page, "#nodes .chosen")


def test_a_shared_weight_is_listed_once_and_a_repeated_one_says_so(open_page, page_of, compressed, two_methods):
    assert [row[0] for row in weight_rows(open_page(compressed))][:1] == ["first stored once, shared with head"]
    # These methods have different numbers of delegates, and so share nothing.
    rows = weight_rows(open_page(two_methods))
    assert rows and all(re.search("in (prefill|decode) the file holds these values 2 times", row[0]) for row in rows)
    model = torch.nn.Linear(64, 64)
    programs = {name: torch.export.export(model, (torch.ones(n, 64),)) for name, n in (("one", 1), ("many", 8))}
    page = page_of(*Lowering(programs, RulesPartitioner("ios18", trial=False)).answers("", {}).plans)
    assert [row[0] for row in weight_rows(page)] == ["aten_linear_default stored once, shared by one, many"]
    assert page.text_content("#weights .format").startswith("float16: 1 weight, 8.2 KB.")


def test_a_format_says_nothing_of_where_the_model_runs(open_page, two_methods):
    page = open_page(two_methods)
    assert page.text_content(".figures div:nth-of-type(4) b") == "0%"
    assert page.text_content("#weights .format").endswith(". This format suits the Neural Engine.")


def test_each_scale_has_its_own_cause_and_each_op_links_to_it(open_page, compressed):
    page = open_page(compressed)
    variants = page.locator(f"#causes li:has([data-rule={FLOAT16_RANGE}]) .variant").all()
    scales = [re.search(r"it peaks at [\d,]+.* scaled by (1/\d+)", variant.text_content()) for variant in variants]
    assert len({scale[1] for scale in scales}) == len(variants) == 2
    for variant, scale in zip(variants, scales, strict=True):
        variant.locator("button").click()
        peak, listed = explained(page), names(page)
        assert variant.text_content().startswith(f"{len(listed)} ops, as in {peak}") and len(listed) > 2
        for position in (n for n, name in enumerate(listed) if name != peak):
            page.locator("#nodes tbody tr").nth(position).dispatch_event("click")
            assert f"a value that is scaled by {scale[1]}," in page.text_content("#explanation")
            page.locator("#explanation button").dispatch_event("click")
            assert (explained(page), names(page)) == (peak, listed) and scale[0] in page.text_content("#explanation")


def test_a_compressed_layer_has_its_own_device_and_the_strip_agrees_with_the_headline(open_page, compressed):
    page = open_page(compressed)
    page.set_viewport_size({"width": 4000, "height": 720})
    headline, (whole,) = float(page.text_content("#estimate").rstrip("%")), widths(page, "#run .devices")
    assert 10 < headline < 90 and 100 * sum(widths(page, "#run i.ane")) / whole == pytest.approx(headline, abs=0.12)
    page.click("#neural-engine [data-rule=ane-blockwise-linear]")
    assert names(page) == ["aten_linear_default_1"]
    page.click("[data-device=merged]")
    assert len([name for name in names(page) if "dequantize" in name]) >= 3 and "aten_linear" not in "".join(
        names(page)
    )


@pytest.mark.parametrize("window", [{"width": 1280, "height": 720}, PHONE])
def test_the_costliest_cause_and_the_warnings_are_on_the_first_screen(page_of, window):
    plan = policy_plan()
    plan.nodes[-2].findings += [Finding(f"repair-{n}", None, "repair", "as usual") for n in range(20)]
    plan.nodes[-1].findings += [Finding(f"warning-{n}", None, "warn", "it may be wrong") for n in range(2)]
    page = page_of(plan, dataclasses.replace(plan, method="other"))
    page.set_viewport_size(window)
    for rule in ("index-put-beside-slice", "warning-0", "warning-1"):
        assert is_in_view(page, f"#urgent li:has([data-rule={rule}]) p")
    in_boxes = "all => all.filter(each => each.closest('.scroll')).length"
    assert page.locator("#causes li").count() > 20 and page.eval_on_selector_all(".entries li", in_boxes) == 0


def test_a_rule_that_why_on_the_cpu_cites_is_listed_and_found(open_page, layers):
    page = open_page(layers)
    page.click("#neural-engine [data-verdict=edge][data-rule=ane-float32]")
    listed = names(page)
    assert re.match(r" +why on the CPU: .*\(ane-float32\)", page.text_content("#explanation .opened"))
    for find in (lambda: page.fill("#search", "ane-float32"), lambda: page.select_option("#rule", "ane-float32")):
        page.click("text=Clear")
        find()
        assert set(listed) <= set(names(page)) and "aten_neg_default" not in names(page)


def test_back_undoes_each_filter_and_returns_the_focus(page_of):
    page = page_of(policy_plan())
    views = []
    for field, change in [
        ("#search", lambda: page.keyboard.type("copy")),
        ("#verdict", lambda: page.select_option("#verdict", "cpu")),
        ("[type=reset]", lambda: page.keyboard.press("Enter")),
        ("#causes [data-rule=gelu-tanh]", lambda: page.keyboard.press("Enter")),
    ]:
        page.focus(field)
        views.append((field, names(page), page.input_value("#search")))
        change()
        assert names(page) != views[-1][1]
    for field, listed, typed in reversed(views):
        page.go_back()
        assert (names(page), page.input_value("#search")) == (listed, typed)
        assert page.locator(f"{field}:focus").count() == 1


def test_a_legend_shows_the_marks_that_are_drawn_and_no_others(open_page, page_of, layers, compressed):
    def marks(page, selector):
        return set(page.eval_on_selector_all(selector, "all => all.map(each => each.className)"))

    plan, _ = rescaled_plan()
    for node in plan.nodes:
        node.findings += [Finding("both", None, "repair", "r", for_float16="rewritten")] * (node.flops == 1_000_000)
    for show in (lambda: open_page(layers), lambda: open_page(compressed), lambda: page_of(plan)):
        page = show()
        assert marks(page, "#picture p.key i") == marks(page, "#run .lane i") != set()
    assert marks(page, "#run .lane i") == {"rescaled", "rewritten"}


def test_on_a_phone_no_name_breaks_within_a_word(open_page, compressed):
    page = open_page(compressed)
    page.set_viewport_size(PHONE)
    page.click("#weights summary")
    page.click("#weights .link:has-text('a_layer')")
    broken = page.evaluate(
        """() => {
            const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
            const range = new Range(), found = [];
            for (let text; (text = texts.nextNode()); )
                for (const word of text.parentElement.closest('script, a') ? [] : text.data.matchAll(/[a-z]{2,}/gi)) {
                    range.setStart(text, word.index), range.setEnd(text, word.index + word[0].length);
                    if (range.getClientRects().length > 1) found.push(word[0]);
                }
            return found;
        }"""
    )
    assert broken == [] and page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_ten_thousand_nodes_with_markup_in_their_names(page_of):
    plan, markup = policy_plan(), "</script><img src=x><b id=made>"
    plan.nodes += [
        dataclasses.replace(plan.nodes[-1], name=f"n{i}{markup}", module=f"{markup}.{i // 50}", code=markup)
        for i in range(10_000)
    ]
    plan.nodes[0].findings = [Finding(f'"{markup}', None, "cpu", f"`{markup}`", markup, [Evidence("reported", markup)])]
    page = page_of(plan, title=markup)
    assert len(names(page)) < 1000
    page.fill("#search", "n9999<")
    page.click("#nodes tbody tr")
    assert names(page) == [f"n9999{markup}"] and markup in page.text_content("#explanation")
    assert page.text_content("h1") == markup and page.locator("#made, img").count() == 0
