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

// Marks outlast a reload, wherever the browser lets a page keep anything.
function remembered(key, marks) {
  try {
    if (marks) localStorage.setItem(key, JSON.stringify(marks));
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function enlivenItems(card, state) {
  const [rows, labels, store] = [every(card, "tr"), JSON.parse(card.dataset.labels), `fastai_tbx.${card.dataset.store}`];
  const nameOf = (row) => row.querySelector(".item").textContent;
  const keyOf = (row) => JSON.stringify([row.dataset.split, nameOf(row), row.dataset.index]);
  state.marks ??= remembered(store) ?? {}; // by that key, the action and the label
  state.shown ??= FIRST_ITEMS;
  state.issue ??= "";

  const button = (name, text, onclick) => make("button", { id: `${card.id}-${name}`, type: "button", onclick }, text);
  const issues = [...new Set(rows.map((row) => row.dataset.issue))];
  const choices = [["", "all"], ...issues.map((issue) => [issue, issue]), ["marked", "marked"]];
  const filter = make("select", { id: `${card.id}-issue`, ariaLabel: "Items to show" }, ...choices.map(([value, text]) => new Option(text, value)));
  filter.value = state.issue;
  filter.onchange = () => (Object.assign(state, { issue: filter.value, shown: FIRST_ITEMS }), show());
  const wanted = () => rows.filter((row) => (state.issue === "marked" ? keyOf(row) in state.marks : [row.dataset.issue, ""].includes(state.issue)));
  const proposed = () => wanted().filter((row) => row.dataset.action && !(keyOf(row) in state.marks));
  const accept = button("accept", "", () => {
    for (const row of proposed()) state.marks[keyOf(row)] = [row.dataset.action, row.dataset.label];
    changed();
  });
  const clear = button("clear", "Clear", () => confirm("Remove all your marks?") && ((state.marks = {}), changed()));
  const save = button("save", "", saveMarks);
  const more = button("more", "", () => ((state.shown += Math.max(MORE_ITEMS, state.shown)), show()));
  const status = make("div", { className: "small", role: "status" });
  card.classList.add("live");
  card.prepend(make("div", { className: "tools" }, make("div", { className: "buttons" }, filter, accept, clear, save), status));
  card.querySelector(".scroll").after(more);

  function labelField(row, mark) {
    const id = `${card.id}-${row.dataset.split}${row.dataset.index}-label`;
    const options = () => [new Option("choose a label", ""), ...labels.map((name) => new Option(name, name))];
    const field = labels.length ? make("select", { id }, ...options()) : make("input", { id, type: "number", step: "any" });
    return Object.assign(field, { ariaLabel: "New label", value: mark[1], oninput: () => ((mark[1] = field.value), remembered(store, state.marks)) });
  }

  // Pressing an item's mark again takes it back.
  function showMark(row) {
    const [key, actions] = [keyOf(row), ["keep", "drop", ...(labels.length || "numeric" in row.dataset ? ["relabel"] : [])]];
    const likely = row.dataset.label || row.querySelectorAll(".field-of .typed")[1]?.textContent;
    const press = (action) => () => {
      if (state.marks[key]?.[0] === action) delete state.marks[key];
      else state.marks[key] = [action, action === "relabel" && labels.includes(likely) ? likely : ""];
      changed([row]);
    };
    const buttons = () => actions.map((action) => button(`${row.dataset.split}${row.dataset.index}-${action}`, action, press(action)));
    const cell = row.querySelector(".marks") ?? row.appendChild(make("td", { className: "marks" }, make("div", { className: "buttons" }, ...buttons())));
    const mark = state.marks[key];
    every(cell, "button").forEach((each) => (each.ariaPressed = each.textContent === mark?.[0]));
    cell.querySelector("select, input")?.remove();
    if (mark?.[0] === "relabel") cell.append(labelField(row, mark));
  }

  function showCounts() {
    const [count, open] = [Object.keys(state.marks).length, proposed().length];
    Object.assign(save, { textContent: `Save ${whole(count)} mark${count === 1 ? "" : "s"}`, disabled: !count });
    Object.assign(accept, { textContent: `Mark ${whole(open)} as proposed`, hidden: !open });
    clear.disabled = !count;
    status.textContent = "";
  }

  function show() {
    const chosen = wanted();
    const visible = new Set(chosen.slice(0, state.shown));
    for (const row of rows) row.hidden = !visible.has(row);
    visible.forEach(showMark);
    Object.assign(more, { textContent: `Show more (${whole(visible.size)} of ${whole(chosen.length)})`, hidden: visible.size === chosen.length });
    showCounts();
  }

  function changed(some) {
    remembered(store, state.marks);
    if (!some) return show();
    some.forEach(showMark);
    showCounts();
  }

  function saveMarks() {
    const marks = Object.entries(state.marks).map(([key, mark]) => [...JSON.parse(key), ...mark]);
    const unlabelled = marks.find(([, , , action, label]) => action === "relabel" && !label);
    if (unlabelled) return void (status.textContent = `Choose a label for ${unlabelled[1]} first.`);
    const lines = marks.map(([split, item, index, action, label]) => [split, item, action, label, index].map(csvCell).join(","));
    download("fixes.csv", `\ufeffsplit,item,action,label,index\r\n${lines.join("\r\n")}\r\n`);
    const valid = marks.some(([split, , , action]) => split === "valid" && action !== "keep");
    const advice = valid ? " Add valid=True to change the validation items too." : "";
    status.replaceChildren("Apply them with ", make("code", {}, 'learn.dls = apply_fixes(learn.dls, "fixes.csv")'), `.${advice}`);
  }

  show();
}
