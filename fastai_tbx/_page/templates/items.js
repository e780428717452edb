// The list of items: more on demand, the reader's marks, and the file that `apply_fixes` reads.

const FIRST_ITEMS = 10;
const MORE_ITEMS = 30;

// As `Audit.fixes().to_csv` does: an apostrophe keeps a spreadsheet from running a text, or making it a number.
function csvCell(text) {
  const isNumberOrDate = /^[\d.][\d.,:/%eE+ -]*$/.test(text) && !/^(0|[1-9]\d{0,10})$/.test(text);
  const guarded = isNumberOrDate || /^(['\t\r]|\s*[=+\-@])/.test(text) ? `'${text}` : text;
  return /[",;\r\n]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// The marks on one data set, by item: an action and a label. They are read afresh for each change, since another window
// may have added some. They outlast a reload, wherever the browser lets a page keep anything.
const unstored = {};

function marksIn(store, change) {
  let marks = (unstored[store] ??= {});
  const attempt = (action) => {
    try {
      action();
    } catch {} // storage is denied, or full
  };
  attempt(() => (marks = JSON.parse(localStorage.getItem(store)) ?? marks));
  change?.(marks);
  if (change) attempt(() => localStorage.setItem(store, JSON.stringify(marks)));
  return (unstored[store] = marks);
}

function enlivenItems(card, state) {
  const [rows, labels, store] = [every(card, "tr"), JSON.parse(card.dataset.labels), `fastai_tbx.${card.dataset.store}`];
  const nameOf = (row) => row.querySelector(".item").textContent;
  const keyOf = (row) => JSON.stringify([row.dataset.split, nameOf(row), row.dataset.index]);
  let marks = marksIn(store);
  state.shown ??= FIRST_ITEMS;
  state.issue ??= "";

  const button = (name, text, onclick) => make("button", { id: `${card.id}-${name}`, type: "button", onclick }, text);
  const issues = [...new Set(rows.map((row) => row.dataset.issue))];
  const choices = [["", "all"], ...issues.map((issue) => [issue, issue]), ["marked", "marked"]];
  const filter = make("select", { id: `${card.id}-issue`, ariaLabel: "Items to show" }, ...choices.map(([value, text]) => new Option(text, value)));
  filter.value = state.issue;
  filter.onchange = () => (Object.assign(state, { issue: filter.value, shown: FIRST_ITEMS }), show());
  const wanted = () => rows.filter((row) => (state.issue === "marked" ? keyOf(row) in marks : [row.dataset.issue, ""].includes(state.issue)));
  const proposed = () => wanted().filter((row) => row.dataset.action && !(keyOf(row) in marks));
  const accept = button("accept", "", () => {
    const some = proposed();
    edit((latest) => some.forEach((row) => (latest[keyOf(row)] ??= [row.dataset.action, row.dataset.label])));
  });
  const clear = button("clear", "Clear", () => confirm("Remove all your marks?") && edit((latest) => Object.keys(latest).forEach((key) => delete latest[key])));
  const save = button("save", "", saveMarks);
  const more = button("more", "", () => ((state.shown += Math.max(MORE_ITEMS, state.shown)), show()));
  const status = make("div", { className: "small", role: "status" });
  card.classList.add("live");
  card.prepend(make("div", { className: "tools" }, make("div", { className: "buttons" }, filter, accept, clear, save), status));
  card.querySelector(".scroll").after(more);

  function labelField(row, mark) {
    const id = `${card.id}-${row.dataset.split}${row.dataset.index}-label`;
    const options = () => [new Option("choose a label", ""), ...labels.map((name) => new Option(name, name))];
    const field = labels.length ? make("select", { id }, ...options()) : make("input", { id, inputMode: "decimal" });
    const oninput = () => (marks = marksIn(store, (latest) => (latest[keyOf(row)] = ["relabel", field.value])));
    return Object.assign(field, { ariaLabel: "New label", value: mark[1], oninput });
  }

  // Pressing an item's mark again takes it back.
  function showMark(row) {
    const [key, actions] = [keyOf(row), ["keep", "drop", ...(labels.length || "numeric" in row.dataset ? ["relabel"] : [])]];
    const likely = row.dataset.label || row.querySelectorAll(".field-of .typed")[1]?.textContent;
    const toggle = (latest, action) => {
      if (marks[key]?.[0] === action) delete latest[key];
      else latest[key] = [action, action === "relabel" && labels.includes(likely) ? likely : ""];
    };
    const press = (action) => () => edit((latest) => toggle(latest, action), [row]);
    const buttons = () => actions.map((action) => button(`${row.dataset.split}${row.dataset.index}-${action}`, action, press(action)));
    const cell = row.querySelector(".marks") ?? row.appendChild(make("td", { className: "marks" }, make("div", { className: "buttons" }, ...buttons())));
    const mark = marks[key];
    every(cell, "button").forEach((each) => (each.ariaPressed = each.textContent === mark?.[0]));
    cell.querySelector("select, input")?.remove();
    if (mark?.[0] === "relabel") cell.append(labelField(row, mark));
  }

  function showCounts() {
    const [count, open] = [Object.keys(marks).length, proposed().length];
    Object.assign(save, { textContent: `Save ${whole(count)} mark${count === 1 ? "" : "s"}`, disabled: !count });
    Object.assign(accept, { textContent: `Mark ${whole(open)} as proposed`, hidden: !open });
    clear.disabled = !count;
    status.textContent = state.hint ?? "";
  }

  function show() {
    const chosen = wanted();
    const visible = new Set(chosen.slice(0, state.shown));
    for (const row of rows) row.hidden = !visible.has(row);
    visible.forEach(showMark);
    Object.assign(more, { textContent: `Show more (${whole(visible.size)} of ${whole(chosen.length)})`, hidden: visible.size === chosen.length });
    showCounts();
  }

  // A row that loses its mark stays in sight, even if only the marked ones are shown.
  function edit(change, some) {
    marks = marksIn(store, change);
    state.hint = "";
    if (!some) return show();
    some.forEach(showMark);
    showCounts();
  }

  function saveMarks() {
    const all = Object.entries(marksIn(store)).map(([key, mark]) => [...JSON.parse(key), ...mark]);
    const isLabel = (label) => (labels.length ? labels.includes(label) : label.trim() && Number.isFinite(Number(label)));
    const unlabelled = all.find(([, , , action, label]) => action === "relabel" && !isLabel(label));
    if (unlabelled) {
      state.hint = labels.length ? `Choose a label for ${unlabelled[1]} first.` : `Give ${unlabelled[1]} a number such as 4.5 first.`;
      return showCounts();
    }
    const lines = all.map(([split, item, index, action, label]) => [split, item, action, label, index].map(csvCell).join(","));
    download("fixes.csv", `\ufeffsplit,item,action,label,index\r\n${lines.join("\r\n")}\r\n`);
    const valid = all.some(([split, , , action]) => split === "valid" && action !== "keep");
    state.hint = `Apply them with learn.dls = apply_fixes(learn.dls, "fixes.csv").${valid ? " Add valid=True to change the validation items too." : ""}`;
    showCounts();
  }

  function catchUp() {
    const before = JSON.stringify(marks);
    if (JSON.stringify((marks = marksIn(store))) !== before) show();
  }

  card.addEventListener("pointerenter", catchUp);
  new IntersectionObserver(catchUp).observe(card);
  show();
}
