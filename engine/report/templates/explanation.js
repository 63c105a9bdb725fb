// Names and source lines are users' text, so they are only ever set through textContent.
function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Wrapped lines get a hanging indent, and an evidence URL becomes a link.
function explanationLine(text) {
  const line = element("span", "");
  const [lead] = text.match(/^ *((values|evidence|rule|help) {2,}|--> |\| +)?/);
  line.style.setProperty("--lead", `${lead.length}ch`);
  const [, before, address, end] = text.match(/^( +evidence {2}\w+, )(https?:\/\/\S+)(\n?)$/) ?? [];
  if (address) line.append(before, Object.assign(element("a", address), { href: address, rel: "noreferrer" }), end);
  else line.append(text);
  return line;
}

function explain(text) {
  const pane = document.getElementById("explanation");
  pane.replaceChildren(...text.match(/[^\n]*\n|[^\n]+/g).map(explanationLine));
  pane.scrollTop = 0;
}
