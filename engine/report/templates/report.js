const byId = (id) => document.getElementById(id);
const { rows, paragraphs, devices } = JSON.parse(byId("data").textContent);
const body = document.querySelector("#nodes tbody");
// The form fields hold all filter state, so every active filter is visible.
const fields = [...document.querySelectorAll("#filters input, #filters select")];
const filters = () => Object.fromEntries(fields.map((field) => [field.id, field.value]));
// Rows are added as the list is scrolled, which keeps a large model quick.
const BATCH = 200;
let matching = [];
let chosen;

function findingsOf(row, { verdict, rule }) {
  return row.findings.filter((each) => (!verdict || each.verdict === verdict) && (!rule || each.rule === rule));
}

function fits(row, wanted) {
  return (
    wanted.search.toLowerCase().split(/\s+/).every((word) => row.searched.includes(word)) &&
    (!wanted.block || `${row.block}` === wanted.block) &&
    (!(wanted.verdict || wanted.rule) || findingsOf(row, wanted).length > 0) &&
    (!wanted.module || `${row.module}.`.startsWith(`${wanted.module}.`)) &&
    (!wanted.ane || row.ane === wanted.ane) &&
    (!wanted.device || row.device === wanted.device) &&
    (!wanted.float16 || row.float16.includes(wanted.float16))
  );
}

// The row to open: a cause rather than its side effects, and of several causes the costliest.
function mostTelling(wanted) {
  const isCause = (row, finding) => findingsOf(row, finding).some((each) => !each.inherited);
  const listed = [...document.querySelectorAll("#causes [data-rule]")].map((link) => link.dataset);
  for (const finding of wanted.rule ? [wanted] : wanted.search ? [] : listed) {
    const row = matching.find((each) => isCause(each, finding));
    if (row) return row;
  }
  return matching.find((row) => row.name.toLowerCase() === wanted.search.trim().toLowerCase()) ?? matching[0];
}

function lineFor(row) {
  const line = Object.assign(element("tr", ""), { tabIndex: -1 });
  const [place, verdicts] = [element("td", ""), element("td", "")];
  const onCpu = row.delegate === null;
  place.append(element("span", onCpu ? "CPU" : `Core ML ${row.delegate}`, onCpu ? "tag on-cpu" : "tag on-coreml"));
  for (const verdict of new Set(row.findings.map((each) => each.verdict))) {
    verdicts.append(element("span", verdict, `tag ${verdict}`));
  }
  const where = element("td", "");
  for (const part of row.module.split(/(?=\.)/)) where.append(part, element("wbr", ""));
  if (!row.module) where.append(row.source.split(/[/\\]/).pop());
  const device = element("td", "");
  if (row.device) device.append(element("i", "", row.device), devices[row.device], " ");
  if (!row.device || row.ane !== "eligible") device.append(element("small", row.ane));
  line.append(element("td", row.name), where, place, verdicts, device);
  return line;
}

function showUpTo(count) {
  for (const row of matching.slice(body.rows.length, count)) body.append(lineFor(row));
  byId("more").hidden = body.rows.length === matching.length;
}

function choose(row) {
  chosen = row;
  explain(row ? row.text.map((number) => paragraphs[number]).join("\n\n") : "No node matches the filters.");
  const mark = (line, on) => Object.assign(line, { className: on ? "chosen" : "", ariaSelected: on, tabIndex: on ? 0 : -1 });
  body.querySelectorAll(".chosen").forEach((line) => mark(line, false));
  if (!row) return;
  const position = matching.indexOf(row);
  showUpTo(position + BATCH);
  return mark(body.rows[position], true);
}

function refresh(preferred) {
  const wanted = filters();
  matching = rows.filter((row) => fits(row, wanted));
  for (const field of fields) field.classList.toggle("on", field.value !== "");
  for (const block of document.querySelectorAll("[data-block]")) block.ariaPressed = block.dataset.block === wanted.block;
  byId("count").textContent = `${matching.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
  body.replaceChildren();
  showUpTo(BATCH);
  const line = choose(matching.includes(preferred) ? preferred : mostTelling(wanted));
  byId("list").scrollTop = line ? line.offsetTop - byId("list").clientHeight / 2 : 0;
}

// The URL holds the view's state, so that Back, Reload and a copied link all show it again.
function address() {
  return `#${new URLSearchParams(Object.entries({ ...filters(), node: chosen?.name }).filter(([, value]) => value))}`;
}
const remember = () => history.replaceState(null, "", address());

function setFilters(wanted) {
  for (const field of fields) {
    field.value = wanted[field.id] ?? "";
    if (field.selectedIndex < 0) field.value = "";
  }
}

function restore() {
  const wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  setFilters(wanted);
  refresh(rows.find((row) => row.name === wanted.node));
}

// Scrolls to a section only if too little of it is visible, so that the page does not jump on every click.
function reveal(section) {
  const { top, bottom, height } = section.getBoundingClientRect();
  const seen = Math.min(bottom, innerHeight) - Math.max(top, 0);
  if (seen < Math.min(height - 1, 260)) section.scrollIntoView({ block: height < innerHeight ? "nearest" : "start" });
}

function offer(id, values) {
  const sorted = [...new Set(values)].filter(Boolean).sort(new Intl.Collator("en", { numeric: true }).compare);
  for (const value of sorted) byId(id).append(new Option(value, value));
}

for (const row of rows) {
  row.findings = row.findings.map(([verdict, rule, inherited]) => ({ verdict, rule, inherited }));
  row.searched = [row.name, row.op, row.module, row.source, ...row.findings.map((each) => each.rule)].join(" ").toLowerCase();
}
offer("verdict", rows.flatMap((row) => row.findings.map((each) => each.verdict)));
offer("rule", rows.flatMap((row) => row.findings.map((each) => each.rule)));
offer("module", rows.flatMap((row) => row.module.split(".").map((_, i, parts) => parts.slice(0, i + 1).join("."))));
offer("ane", rows.map((row) => row.ane));
for (const field of fields) field.hidden = field.options?.length === 1;

byId("filters").oninput = () => {
  refresh();
  remember();
};
byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").onreset = (event) => {
  event.preventDefault();
  setFilters({});
  refresh(chosen);
  remember();
};
for (const link of document.querySelectorAll("#run button, .link")) {
  link.onclick = (event) => {
    const wasOn = link.ariaPressed === "true";
    setFilters(wasOn ? {} : link.dataset);
    refresh(rows.find((row) => row.name === link.dataset.node));
    if (!wasOn) reveal(byId("table"));
    // From the keyboard, the next key should act on the list that has just come into view.
    if (!wasOn && event.detail === 0) body.querySelector(".chosen")?.focus();
    history.pushState(null, "", address());
  };
}
body.onclick = (event) => {
  const line = event.target.closest("tr");
  if (!line) return;
  choose(matching[line.sectionRowIndex]);
  reveal(byId("details"));
  remember();
};
body.addEventListener("keydown", (event) => event.key === "Enter" && reveal(byId("details")));
onMove(body, ROW_KEYS, (next) => {
  choose(matching[next(matching.indexOf(chosen), matching.length)]).focus();
  remember();
});
byId("more").onclick = () => showUpTo(body.rows.length + BATCH);
new IntersectionObserver(([entry]) => entry.isIntersecting && byId("more").click(), { root: byId("list") }).observe(byId("more"));
addEventListener("popstate", restore);
restore();
