const byId = (id) => document.getElementById(id);
const { rows, paragraphs, devices, causes } = JSON.parse(byId("data").textContent);
const body = document.querySelector("#nodes tbody");
// The form fields hold all filter state, so every active filter is visible.
const fields = [...document.querySelectorAll("#filters input, #filters select")];
const filters = () => Object.fromEntries(fields.map((field) => [field.id, field.value]));
// Rows are added as the list is scrolled, which keeps a large model quick.
const BATCH = 200;
let matching = [];
let chosen;
// Whether the latest entry of the history was made by typing, so that more typing changes it and adds none.
let isTyping = false;

function findingsOf(row, { verdict, rule, float16 }) {
  return row.findings.filter(
    (each) => (!verdict || each.verdict === verdict) && (!rule || each.rule === rule) && (!float16 || each.float16 === float16),
  );
}
const namesFinding = (wanted) => Boolean(wanted.verdict || wanted.rule || wanted.float16);
const causeNamed = (id) => causes.find((cause) => cause.id === id);
const rowNamed = (name) => rows.find((row) => row.name === name);

function fits(row, wanted) {
  return (
    wanted.search.toLowerCase().split(/\s+/).every((word) => row.searched.includes(word)) &&
    (!wanted.method || row.method === wanted.method) &&
    (!wanted.block || `${row.block}` === wanted.block) &&
    (!(wanted.verdict || wanted.rule) || findingsOf(row, { ...wanted, float16: "" }).length > 0) &&
    (!wanted.float16 || findingsOf(row, { float16: wanted.float16 }).length > 0) &&
    (!wanted.module || `${row.module}.`.startsWith(`${wanted.module}.`)) &&
    (!wanted.ane || row.ane === wanted.ane) &&
    (!wanted.cause || causeNamed(wanted.cause).rows.has(row.name)) &&
    (!wanted.device || row.devices.includes(wanted.device))
  );
}

// The row to open: a cause rather than its side effects, and of several causes the costliest.
function mostTelling(wanted) {
  const peak = matching.find((row) => row.name === causeNamed(wanted.cause)?.node);
  if (peak) return peak;
  const isCause = (row, finding) => findingsOf(row, finding).some((each) => !each.inherited);
  const listed = [...document.querySelectorAll("#causes .head [data-rule]")].map((link) => link.dataset);
  const isOfPlan = !(wanted.search || wanted.ane || wanted.device);
  for (const finding of namesFinding(wanted) ? [wanted] : isOfPlan ? listed : []) {
    const row = matching.find((each) => isCause(each, finding));
    if (row) return row;
  }
  return matching.find((row) => row.name.toLowerCase() === wanted.search.trim().toLowerCase()) ?? matching[0];
}

// The row that a point of a strip stands for. A span's width is shared among its rows by their FLOPs.
function rowAt(span, x) {
  const [first, last] = [span.dataset.first, span.dataset.last].map(rowNamed);
  const own = rows.slice(rows.indexOf(first), rows.indexOf(last) + 1).filter((row) => row.block === first.block);
  const { left, width } = span.getBoundingClientRect();
  let ahead = ((x - left) / width) * own.reduce((sum, row) => sum + row.flops, 0);
  return own.find((row) => (ahead -= row.flops) < 0) ?? last;
}

function lineFor(row) {
  const line = Object.assign(element("tr", ""), { tabIndex: -1 });
  const [place, verdicts] = [element("td", ""), element("td", "")];
  const onCpu = row.delegate === null;
  place.append(element("span", onCpu ? "CPU" : `Core ML ${row.delegate}`, onCpu ? "tag on-cpu" : "tag on-coreml"));
  for (const verdict of new Set(row.findings.map((each) => each.verdict))) {
    if (verdict === "edge") continue;
    verdicts.append(element("span", verdict, `tag ${verdict}`));
    verdicts.lastChild.dataset.verdict = verdict;
  }
  const where = element("td", "");
  where.append(...breakable(row.module || row.source.split(/[/\\]/).pop()));
  const device = element("td", "");
  const [main] = row.devices;
  if (main) device.append(main === "merged" ? "" : element("i", "", main), devices[main], " ");
  if (!main || row.ane !== "eligible") device.append(element("small", row.ane));
  else if (main === "cpu" && row.staying.length) device.append(element("small", "eligible, not worth a switch"));
  const name = element("td", "");
  name.append(...breakable(row.name));
  line.append(name, where, place, verdicts, device);
  return line;
}

function showUpTo(count) {
  for (const row of matching.slice(body.rows.length, count)) body.append(lineFor(row));
  byId("more").hidden = body.rows.length === matching.length;
}

// `asked` picks the finding to open, as the filters do.
function choose(row, asked = filters()) {
  chosen = row;
  const finding = row && namesFinding(asked) ? findingsOf(row, asked)[0] : causeNamed(asked.cause);
  const texts = (numbers) => numbers.map((number) => paragraphs[number]);
  explain(row ? texts(row.text) : ["No node matches the filters."], texts(row?.quiet ?? []), finding);
  const mark = (line, on) => Object.assign(line, { className: on ? "chosen" : "", ariaSelected: on, tabIndex: on ? 0 : -1 });
  body.querySelectorAll(".chosen").forEach((line) => mark(line, false));
  if (!row) return;
  const position = matching.indexOf(row);
  showUpTo(position + BATCH);
  return mark(body.rows[position], true);
}

function refresh(preferred, asked = {}) {
  const wanted = filters();
  matching = rows.filter((row) => fits(row, wanted));
  for (const field of fields) field.classList.toggle("on", field.value !== "");
  for (const block of document.querySelectorAll("[data-block]")) block.ariaPressed = block.dataset.block === wanted.block;
  byId("count").textContent = `${matching.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
  body.replaceChildren();
  showUpTo(BATCH);
  const opened = { ...wanted, ...asked };
  const line = choose(matching.includes(preferred) ? preferred : mostTelling(opened), opened);
  byId("list").scrollTop = line ? line.offsetTop - (byId("list").clientHeight - line.offsetHeight) / 2 : 0;
}

// The URL holds the view's state, so that Back, Reload and a copied link all show it again.
function address() {
  return `#${new URLSearchParams(Object.entries({ ...filters(), node: chosen?.name }).filter(([, value]) => value))}`;
}
const remember = () => history.replaceState(history.state, "", address());

function leave(from, distance) {
  goOn(address(), from, distance);
  isTyping = false;
}

function setFilters(wanted) {
  for (const field of fields) {
    field.value = wanted[field.id] ?? "";
    if (field.selectedIndex < 0) field.value = "";
  }
}

function restore() {
  const wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  setFilters(wanted);
  const wasInList = body.contains(document.activeElement);
  refresh(rowNamed(wanted.node));
  isTyping = false;
  restoreFocus(wasInList);
}

function offer(id, values) {
  const sorted = [...new Set(values)].filter(Boolean).sort(inOrder);
  for (const value of sorted) byId(id).append(new Option(value, value));
}

for (const row of rows) {
  row.findings = row.findings.map(([verdict, rule, inherited, float16]) => ({ verdict, rule, inherited, float16 }));
  const rules = row.findings.map((each) => each.rule);
  const cited = row.staying.flatMap((number) => paragraphs[number].match(/\(.*?\)/g) ?? []);
  row.searched = [row.name, row.op, row.module, row.source, paragraphs[row.code], ...rules, ...cited].join(" ").toLowerCase();
}
offer("verdict", rows.flatMap((row) => row.findings.map((each) => each.verdict)));
offer("rule", rows.flatMap((row) => row.findings.map((each) => each.rule)));
for (const cause of causes) cause.rows = new Set(cause.rows);
offer("cause", causes.map((cause) => cause.id));
offer("module", rows.flatMap((row) => row.module.split(".").map((_, i, parts) => parts.slice(0, i + 1).join("."))));
offer("ane", rows.map((row) => row.ane));
for (const field of fields) field.hidden = field.options?.length === 1;

byId("filters").oninput = ({ target }) => {
  refresh();
  if (isTyping && target.id === "search") remember();
  else leave(target);
  isTyping = target.id === "search";
};
byId("search").onblur = () => (isTyping = false);
byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").onreset = (event) => {
  event.preventDefault();
  setFilters({});
  refresh(chosen);
  if (address() !== location.hash) leave(byId("filters").querySelector("[type=reset]"));
};
const focusChosen = () => body.querySelector(".chosen")?.focus({ preventScroll: true });
for (const link of document.querySelectorAll("#run button, .link")) {
  link.onclick = (event) => {
    const span = event.target.closest(".lane i");
    const isMark = span?.parentElement.matches(".float16");
    const wasOn = !span && link.ariaPressed === "true";
    setFilters(wasOn ? {} : isMark ? { float16: span.className } : link.dataset);
    const asked = link.dataset.opens && !wasOn ? { verdict: "cpu", rule: link.dataset.opens } : {};
    refresh(span ? rowAt(span, event.clientX) : rowNamed(link.dataset.node), asked);
    leave(link, wasOn ? 0 : distanceToChoice());
    // From the keyboard, the next key should act on the list that has just come into view.
    if (!wasOn && event.detail === 0) focusChosen();
  };
}
// An op that follows a scale links to the node that the scale was chosen for.
byId("explanation").onclick = (event) => {
  const link = event.target.closest("button");
  if (!link) return;
  const peak = rows.find((row) => row.method === chosen.method && row.name.split("/").pop() === link.value);
  const cause = causes.find((each) => each.node === peak.name && each.rows.has(chosen.name));
  setFilters(cause ? { cause: cause.id } : { float16: "rescaled" });
  refresh(peak);
  leave(body);
  focusChosen();
};
function revealChosen() {
  const distance = distanceTo(byId("details")) && distanceToChoice();
  if (distance) leave(body, distance);
  else remember();
}
body.onclick = (event) => {
  const line = event.target.closest("tr");
  if (!line) return;
  const { verdict } = event.target.dataset;
  choose(matching[line.sectionRowIndex], verdict && verdict !== filters().verdict ? { verdict } : filters());
  revealChosen();
};
body.addEventListener("keydown", (event) => event.key === "Enter" && revealChosen());
onMove(body, ROW_KEYS, (next) => {
  choose(matching[next(matching.indexOf(chosen), matching.length)]).focus();
  remember();
});
byId("more").onclick = () => showUpTo(body.rows.length + BATCH);
new IntersectionObserver(([entry]) => entry.isIntersecting && byId("more").click(), { root: byId("list") }).observe(byId("more"));
addEventListener("popstate", restore);
restore();
