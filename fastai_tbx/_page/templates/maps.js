// What is under the pointer, in a heat map and in a confusion matrix.

function enlivenHeatMap(root, card) {
  const [field, layers] = [card.querySelector(".field"), every(card, ".layers > div")];
  const [sampled, [first, last]] = [card.dataset.sampled.split(",").map(Number), JSON.parse(card.dataset.span)];
  const columnOf = (step) => clamp(Math.floor(((step - first) / (last - first)) * sampled.length), 0, sampled.length - 1);
  const unlight = () => card.querySelector(".lit")?.classList.remove("lit");
  const point = (event) => {
    const [across, down] = sharesIn(field, event);
    const layer = layers[Math.min(Math.floor(down * layers.length), layers.length - 1)];
    const column = Math.min(Math.floor(across * sampled.length), sampled.length - 1);
    const { steps, values } = pointsOf(layer);
    // A column may stand for several samples, of which it shows only the most extreme.
    const places = [...steps.keys()].filter((place) => steps[place] === sampled[column] || columnOf(steps[place]) === column);
    const shown = (value) => ("share" in card.dataset ? `${Number((100 * value).toPrecision(4))}%` : exactly(value));
    const rows = places.slice(0, 20).map((place) => make("div", {}, make("b", {}, shown(values[place])), ` at step ${whole(steps[place])}`));
    unlight();
    layer.classList.add("lit");
    showTip(root, event, make("b", {}, layer.textContent), ...(rows.length ? rows : [make("div", {}, "not measured here")]));
  };
  onPoint(root, card.querySelector(".rows"), point, unlight);
}

function enlivenMatrix(root, table) {
  const unlight = () => every(table, ".lit").forEach((heading) => heading.classList.remove("lit"));
  const point = (event) => {
    const cell = document.elementFromPoint(event.clientX, event.clientY)?.closest("td, th");
    unlight();
    if (!cell || !table.contains(cell)) return hideTip(root);
    if (cell.matches("th")) return showTip(root, event, cell.textContent);
    if (!cell.cellIndex) return hideTip(root);
    const [row, column] = [cell.parentElement.cells[0], table.rows[0].cells[cell.cellIndex]];
    [row, column].forEach((heading) => heading.classList.add("lit"));
    showTip(root, event, make("div", {}, `${row.textContent} → ${column.textContent}`), make("b", {}, cell.textContent || "0"));
  };
  onPoint(root, table, point, unlight);
}
