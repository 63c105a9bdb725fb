"use strict";
// Names and source lines are users' text, so they are only ever set through textContent.
const { rows, paragraphs } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const body = document.querySelector("#nodes tbody");
const blocks = [...document.querySelectorAll("#run button")];
// Rows are added as the list is scrolled, which keeps a large model quick.
const BATCH = 200;
let matching = [];
let stretch = null;
let chosen = null;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function choose(row) {
  chosen = row;
  byId("explanation").textContent = row.text.map((number) => paragraphs[number]).join("\n\n");
  [...body.rows].forEach((line, position) => line.classList.toggle("chosen", matching[position] === row));
}

const fileAndLine = (row) => row.source.split(/[/\\]/).pop();

function lineFor(row) {
  const line = element("tr", "", row === chosen ? "chosen" : "");
  const [place, verdicts] = [element("td", ""), element("td", "")];
  const onCpu = row.delegate === null;
  place.append(element("span", onCpu ? "CPU" : `Core ML ${row.delegate}`, onCpu ? "tag on-cpu" : "tag on-coreml"));
  verdicts.append(...row.verdicts.map((verdict) => element("span", verdict, `tag ${verdict}`)));
  line.append(element("td", row.name), element("td", row.module || fileAndLine(row)), place, verdicts, element("td", row.ane));
  line.tabIndex = 0;
  line.onclick = () => choose(row);
  line.onkeydown = (event) => event.key === "Enter" && choose(row);
  return line;
}

function showMore() {
  body.append(...matching.slice(body.rows.length, body.rows.length + BATCH).map(lineFor));
  byId("more").hidden = body.rows.length === matching.length;
}

function refresh() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const [verdict, rule, module] = ["verdict", "rule", "module"].map((id) => byId(id).value);
  matching = rows.filter(
    (row) =>
      words.every((word) => row.searched.includes(word)) &&
      (!verdict || row.verdicts.includes(verdict)) &&
      (!rule || row.rules.includes(rule)) &&
      (!module || `${row.module}.`.startsWith(`${module}.`)) &&
      (stretch === null || row.stretch === stretch),
  );
  blocks.forEach((block, number) => block.setAttribute("aria-pressed", number === stretch));
  byId("count").textContent = `${matching.length} of ${rows.length}`;
  body.replaceChildren();
  byId("list").scrollTop = 0;
  showMore();
}

function offer(id, values) {
  const sorted = [...new Set(values)].filter(Boolean).sort(new Intl.Collator("en", { numeric: true }).compare);
  byId(id).append(...sorted.map((value) => new Option(value, value)));
}

function showOnly(setFilter) {
  byId("filters").querySelectorAll("input, select").forEach((field) => (field.value = ""));
  stretch = null;
  setFilter();
  refresh();
  if (matching.length) choose(matching[0]);
}

for (const row of rows) row.searched = [row.name, row.op, row.module, row.source, ...row.rules].join(" ").toLowerCase();
offer("verdict", rows.flatMap((row) => row.verdicts));
offer("rule", rows.flatMap((row) => row.rules));
offer("module", rows.flatMap((row) => row.module.split(".").map((_, i, parts) => parts.slice(0, i + 1).join("."))));

byId("filters").oninput = refresh;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").onreset = () => showOnly(() => {});
byId("more").onclick = showMore;
new IntersectionObserver(([entry]) => entry.isIntersecting && showMore(), { root: byId("list") }).observe(byId("more"));
blocks.forEach((block, number) => {
  block.onclick = () => {
    const wasChosen = stretch === number;
    showOnly(() => (stretch = wasChosen ? null : number));
  };
});
for (const link of document.querySelectorAll("[data-rule]")) {
  link.onclick = () => showOnly(() => (byId("rule").value = link.dataset.rule));
}

refresh();
const first = rows.find((row) => row.delegate === null) ?? rows[0];
if (first) choose(first);
