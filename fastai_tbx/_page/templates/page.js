// Brings a page to life. All that the reader changes is kept in `states`, by the id of the element that it belongs to,
// so that the tab can hand it on to the next version of the page.

// A link unfolds and outlines its target. It leaves the address alone, which belongs to the notebook or to TensorBoard.
function followLink(root, event) {
  const link = event.target.closest("a");
  const target = link && root.querySelector(link.hash);
  if (!target) return;
  event.preventDefault();
  event.stopPropagation();
  root.querySelector(".linked")?.classList.remove("linked");
  target.classList.add("linked");
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    fold.open = true;
    fold.classList.remove("out");
  }
  const named = target.querySelector(".layers > .alarm");
  const isSmall = target.matches(".card") && target.offsetHeight < innerHeight;
  (isSmall ? target : named ?? target).scrollIntoView({ block: isSmall || named ? "center" : "start" });
}

function enliven(root, states = {}) {
  if (!root || root.isLive) return; // a notebook may show one page twice, and runs the script of each
  root.isLive = true;
  const stateOf = (element) => (states[element.id] ??= {});
  root.addEventListener("click", (event) => followLink(root, event), true);
  const redraw = enlivenCharts(root, stateOf);
  for (const card of every(root, ".map")) enlivenHeatMap(root, card);
  for (const table of every(root, ".matrix")) enlivenMatrix(root, table);
  for (const card of every(root, ".items")) enlivenItems(card, stateOf(card));
  for (const card of every(root, ".standings")) enlivenTable(root, card, stateOf(card), redraw);
  redraw();
}
