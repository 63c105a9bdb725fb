// Each entry of the browser's history keeps the control that the reader left it by, and Back gives that the focus.
const controls = [...document.querySelectorAll("a, button, input, select, summary")];

// The browser keeps the page's position with the entry that it leaves, so the new entry must come before the scrolling.
function goOn(address, from, distance = 0) {
  history.replaceState({ focus: from.closest("#nodes") ? "row" : controls.indexOf(from) }, "");
  history.pushState(null, "", address);
  scrollBy(0, distance);
}

// The newest entry has kept none. The list's rows are made anew, so a focus that was there must be put back.
function restoreFocus(wasInList) {
  const place = history.state?.focus ?? (wasInList ? "row" : -1);
  (place === "row" ? document.querySelector("#nodes .chosen") : controls[place])?.focus({ preventScroll: true });
}
