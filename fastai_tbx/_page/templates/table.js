// The table of runs: sorting, filtering, and the choice of runs and columns. The curves follow it.

// Numbers in a text count by their values, so lr0.001 comes before lr0.01, and run9 before run10.
function inOrder(a, b) {
  const [left, right] = [a, b].map((text) => text.split(/(\d+(?:\.\d+)?(?:e-\d+)?)/));
  const orders = left.map((part, place) => (place >= right.length ? 1 : place % 2 ? part - right[place] : part.localeCompare(right[place])));
  return orders.find(Boolean) ?? left.length - right.length;
}

function holds(cell, text, sign, wanted) {
  const [value, number] = [cell.dataset.value, wanted.replaceAll(",", "")].map((each) => Math.fround(each));
  const isEqual = value === number || ` ${text.replaceAll(",", "")} `.includes(` ${wanted} `);
  return { "<": value < number, ">": value > number, "<=": value <= number, ">=": value >= number, "!=": !isEqual }[sign] ?? isEqual;
}

function enlivenTable(root, card, state, redraw) {
  const [headings, rows] = [every(card, "thead th"), every(card, "tbody tr")];
  const names = headings.map((heading) => heading.textContent.trim());
  const textOf = (cell) => cell.title || cell.textContent.trim();
  state.filter ??= "";
  state.unticked ??= {}; // by row
  state.folded ??= {}; // by the name of a column

  // A word may be anywhere in the row. A condition, such as lr<0.01, looks in the column of that name.
  const short = names.map((name) => name.toLowerCase().replace(/ (best|final)$/, ""));
  const escaped = short.map((name) => name.replace(/[^\w\s]/g, "\\$&"));
  const condition = new RegExp(`(?<!\\S)(${escaped.join("|")})\\s*([<>!=]=|[<>=])\\s*(\\S+)`, "g");

  function passes(row) {
    const typed = state.filter.toLowerCase().replace(/,(\s|$)/g, " ");
    const cells = [...row.cells].map((cell) => [cell, textOf(cell).toLowerCase()]);
    const all = [row.querySelector("a").title.toLowerCase(), ...cells.map(([, text]) => text)].join(" ");
    const isMet = [...typed.matchAll(condition)].every(([, name, sign, wanted]) => holds(...cells[short.indexOf(name)], sign, wanted));
    return isMet && typed.replace(condition, "").split(/\s+/).every((word) => all.includes(word));
  }

  // Whichever way it is sorted, a gap or a failed run's score comes last.
  function compare(column, a, b) {
    const [x, y] = [a.cells[column], b.cells[column]];
    const isLast = (cell) => ["", "–", "NaN"].includes(textOf(cell)) || cell.matches(".failed .score");
    const order = "value" in x.dataset && "value" in y.dataset ? x.dataset.value - y.dataset.value : inOrder(textOf(x), textOf(y));
    return isLast(x) - isLast(y) || order * state.way;
  }

  function sort() {
    const column = names.indexOf(state.sorted);
    headings.forEach((heading, place) => (heading.ariaSort = place !== column ? null : state.way > 0 ? "ascending" : "descending"));
    if (column >= 0) card.querySelector("tbody").append(...[...rows].sort((a, b) => compare(column, a, b)));
  }

  function narrow() {
    for (const row of rows) row.hidden = !passes(row);
    const drawn = new Set(rows.filter((row) => !row.hidden && !state.unticked[row.dataset.row]).map((row) => row.dataset.row));
    for (const part of every(root, "[data-row]:not(tr, [data-row=''])")) part.classList.toggle("out", !drawn.has(part.dataset.row));
    for (const row of rows) row.querySelector("input").checked = !state.unticked[row.dataset.row];
    all.checked = rows.every((row) => row.hidden || drawn.has(row.dataset.row));
    count.textContent = drawn.size < rows.length ? `${drawn.size} of ${rows.length} drawn` : "";
    redraw();
  }

  function fold() {
    for (const row of every(card, "tr")) [...row.cells].forEach((cell, column) => (cell.hidden = Boolean(state.folded[names[column]])));
  }

  const box = (id, ariaLabel, change) => make("input", { id: `${card.id}-${id}`, type: "checkbox", ariaLabel, onchange: ({ target }) => change(target.checked) });
  const tick = (some) => (isOn) => (some().forEach((row) => (state.unticked[row.dataset.row] = !isOn)), narrow());
  const all = box("all", "Draw every run", tick(() => rows.filter((row) => !row.hidden)));
  const count = make("span", { className: "soft", role: "status" });

  headings.forEach((heading, column) => {
    const onclick = () => {
      state.way = state.sorted === names[column] ? -state.way : heading.dataset.way === "max" ? -1 : 1;
      state.sorted = names[column];
      sort();
    };
    heading.append(make("button", { id: `${card.id}-by-${names[column]}`, type: "button", onclick }, ...heading.childNodes));
  });
  headings[0].prepend(all);
  for (const row of rows) {
    row.cells[0].firstElementChild.prepend(box(row.dataset.row, `Draw ${row.querySelector("a").textContent}`, tick(() => [row])));
    for (const event of ["pointerenter", "focusin"]) row.addEventListener(event, () => light(root, row.dataset.row));
    for (const event of ["pointerleave", "focusout"]) row.addEventListener(event, ({ pointerType }) => pointerType !== "touch" && light(root, ""));
  }

  const filter = make("input", { id: `${card.id}-filter`, type: "search", ariaLabel: "Filter the runs", placeholder: "Filter: a word, or lr<0.01", value: state.filter });
  filter.oninput = () => ((state.filter = filter.value), narrow());
  const choices = names.slice(1).map((name) => {
    const choice = box(`column-${name}`, null, (isOn) => ((state.folded[name] = !isOn), fold()));
    return make("label", {}, Object.assign(choice, { checked: !state.folded[name] }), name);
  });
  const columns = make("details", { id: `${card.id}-columns`, className: "columns" }, make("summary", {}, "Columns"), make("div", {}, ...choices));
  card.querySelector(".about").prepend(filter, columns, count);
  sort();
  fold();
  narrow();
}
