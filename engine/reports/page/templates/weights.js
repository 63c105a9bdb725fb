// A click on a column's heading sorts the weights by it, and another reverses the order.
for (const button of document.querySelectorAll("#weights [data-sort]")) {
  button.onclick = () => {
    const [heading, key, listed] = [button.parentElement, button.dataset.sort, document.querySelector("#weights tbody")];
    const falls = heading.ariaSort ? heading.ariaSort === "ascending" : key === "bytes";
    for (const each of heading.parentElement.children) each.ariaSort = null;
    heading.ariaSort = falls ? "descending" : "ascending";
    listed.append(...[...listed.rows].sort((a, b) => inOrder(a.dataset[key], b.dataset[key]) * (falls ? -1 : 1)));
  };
}
