// Names and source lines are users' text, so they are only ever set through textContent.
function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

const inOrder = new Intl.Collator("en", { numeric: true }).compare;

// A long name or path wraps between its words, and never within its line number or just before it.
function breakable(text) {
  const wrapped = (part) => part.split(/(?<=\w)(?=[._][a-zA-Z])|(?<=[/\\]|\w[([])/).flatMap((piece, i) => (i ? [element("wbr", ""), piece] : piece));
  return text.split(/(\.\w{1,8}:\d+)/).flatMap((part, position) => (position % 2 ? element("nobr", part) : wrapped(part)));
}

// Wrapped lines get a hanging indent. An evidence URL becomes a link, and so does the node that a scale was chosen for.
function explanationLine(text) {
  const line = element("span", "");
  const [lead] = text.match(/^ *((values|evidence|rule|help|cause) {2,}|--> |\| +)?/);
  line.style.setProperty("--lead", `${lead.length}ch`);
  const [, before, address, end] = text.match(/^( +evidence {2}\w+, )(https?:\/\/\S+)(\n?)$/) ?? [];
  const [, label, peak, reason] = text.match(/^( +cause {5})(\S+)(: .*\n?)$/) ?? [];
  if (address) line.append(before, Object.assign(element("a", address), { href: address, title: address, rel: "noreferrer" }), end);
  else if (peak) {
    const link = Object.assign(element("button", "", "link"), { value: peak });
    link.append(...breakable(peak));
    line.append(label, link, ...breakable(reason));
  } else line.append(...breakable(text));
  return line;
}

const linesOf = (text) => text.match(/[^\n]*\n|[^\n]+/g) ?? [];
const indentOf = (line) => line.search(/\S|$/);

// The end of the part that begins at `start`: that line, and those indented below it.
function endOfPart(lines, start) {
  const end = lines.findIndex((line, i) => i > start && indentOf(line) <= indentOf(lines[start]));
  return end < 0 ? lines.length : end;
}

// Moves the part that `isWanted` begins to the top, along with the parts that hold it. Returns null if there is none.
function withPartFirst(lines, isWanted) {
  for (let start = 0, end; start < lines.length; start = end) {
    end = endOfPart(lines, start);
    const below = lines.slice(start + 1, end);
    const inner = isWanted(lines[start]) ? below : withPartFirst(below, isWanted);
    if (inner) return [lines[start], ...inner, ...lines.slice(0, start), ...lines.slice(end)];
  }
  return null;
}

// Shows a node's paragraphs. The finding that was asked for, if any, is marked and comes right after the heading.
function explain([heading, ...rest], quiet, finding) {
  // An op that is outside because it could not be kept whole is listed as `cpu`, and explained as `decompose`.
  const verdicts = finding?.verdict === "cpu" ? ["cpu", "decompose"] : [finding?.verdict];
  const isWanted = (line) =>
    finding?.verdict === "edge"
      ? line.trim().startsWith("why on the CPU") && line.includes(finding.rule)
      : verdicts.includes(line.trim().split(": ")[0]) && line.trim().split(/,? /)[1] === finding.rule;
  const moved = rest.map((paragraph) => withPartFirst(paragraph.split("\n"), isWanted)?.join("\n"));
  const ordered = [heading, ...moved.filter(Boolean), ...rest.filter((_, i) => !moved[i])];
  const lines = linesOf(ordered.join("\n\n"));
  const shown = lines.map(explanationLine);
  const start = lines.findIndex(isWanted);
  if (start >= 0) shown.slice(start, endOfPart(lines.map((line) => line.trimEnd()), start)).forEach((line) => line.classList.add("opened"));
  document.getElementById("explanation").replaceChildren(...shown);
  const others = document.getElementById("quiet");
  others.hidden = !quiet.length;
  others.firstChild.textContent = `${quiet.length} ${quiet.length === 1 ? "rule" : "rules"} did not fire`;
  others.ontoggle = () => others.lastChild.replaceChildren(...linesOf(others.open ? quiet.join("\n") : "").map(explanationLine));
  others.ontoggle();
  document.getElementById("pane").scrollTop = 0;
}
