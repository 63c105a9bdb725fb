// A list is one tab stop, and these keys move within it. Every other key stays the browser's.
const ROW_KEYS = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const BLOCK_KEYS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

function onMove(list, keys, move) {
  list.addEventListener("keydown", (event) => {
    if (!(event.key in keys) || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    move((position, count) => Math.max(0, Math.min(count - 1, position + keys[event.key])));
  });
}

for (const toolbar of document.querySelectorAll("[role=toolbar]")) {
  const buttons = [...toolbar.querySelectorAll("button")];
  const stopAt = (stop) => buttons.forEach((button) => (button.tabIndex = button === stop ? 0 : -1));
  stopAt(buttons[0]);
  toolbar.addEventListener("focusin", (event) => buttons.includes(event.target) && stopAt(event.target));
  onMove(toolbar, BLOCK_KEYS, (next) => buttons[next(buttons.indexOf(document.activeElement), buttons.length)].focus());
}
