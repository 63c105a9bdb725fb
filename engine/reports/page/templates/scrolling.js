// How far the page must scroll to show enough of a section. It is 0 if it shows already, so that the page does not jump.
function distanceTo(section) {
  const { top, bottom, height } = section.getBoundingClientRect();
  if (top >= -1 && Math.min(bottom, innerHeight) - top >= Math.min(height - 1, 260)) return 0;
  return top < 0 || height >= innerHeight ? top : bottom - innerHeight;
}

// On a narrow screen the explanation is below the list, which is short enough there for both to be seen.
function distanceToChoice() {
  const [table, list, details] = ["table", "list", "details"].map((id) => document.getElementById(id));
  const isStacked = details.offsetTop > table.offsetTop;
  if (!isStacked) return distanceTo(table);
  const { top } = list.getBoundingClientRect();
  return top >= -1 && !distanceTo(details) ? 0 : top - 8;
}
