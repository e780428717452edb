// The fastai tab of TensorBoard. It is served after the page's own scripts, as one module.
const LAYOUT = `
  <style>
    body { display: flex; margin: 0; overflow-anchor: none; font: 14px Roboto, Helvetica, Arial, sans-serif; --paper: #fff; color: #1c2128; background: var(--paper); }
    html.dark { color-scheme: dark; }
    html.dark body { --paper: #303030; color: #e3e7ec; }
    nav { position: sticky; top: 0; flex: 0 0 190px; box-sizing: border-box; height: 100vh; padding: 16px 12px;
          overflow: auto; border-right: 1px solid #8884; }
    nav label { display: flex; gap: 6px; align-items: start; padding: 3px 0; overflow-wrap: anywhere; }
    nav > label { font-weight: 600; }
    main { flex: 1; min-width: 0; max-width: 1400px; padding: 12px 20px 40px; }
    #status { position: fixed; top: 8px; right: 20px; z-index: 9; margin: 0; padding: 4px 14px; border-radius: 14px; color: #fff; background: #55606c; }
    #status:empty { display: none; }
    main.working { opacity: 0.6; }
    @media (max-width: 700px) { body { display: block; } nav { position: static; height: auto; max-height: 120px; } }
  </style>
  <nav><label><input type="checkbox" id="all" checked>All runs</label><div id="runs"></div></nav>
  <p id="status" role="status">Reading the runs…</p><main id="page"></main>`;

const element = (id) => document.getElementById(id);
const boxes = new Map(); // by run
let shown = null; // the chosen runs and their sizes, when the page was last asked for
const states = {}; // what the reader has changed in the page
const folds = {}; // and which parts the reader has opened or closed, by id
const PAUSE = 900; // milliseconds without a tick, after which the choice of runs counts as made
let [ticking, building, pointer] = [null, false, null];

async function ask(address) {
  const response = await fetch(address);
  if (!response.ok) throw new Error(`${response.status} ${response.statusText}`);
  return response;
}

function listRuns(names) {
  if (JSON.stringify(names) === JSON.stringify([...boxes.keys()])) return;
  const before = new Map(boxes);
  boxes.clear();
  const labels = names.map((name) => {
    const box = Object.assign(document.createElement("input"), { type: "checkbox" });
    box.checked = before.get(name)?.checked ?? element("all").checked;
    boxes.set(name, box);
    const label = document.createElement("label");
    label.append(box, name);
    return label;
  });
  element("runs").replaceChildren(...labels);
}

// The first part that begins in sight, or else the innermost that is in sight at all.
function landmark() {
  const parts = every(element("page"), "[id]").filter((part) => part.checkVisibility() && !part.closest(".scroll, .tools"));
  const tops = parts.map((part) => [part.id, part.getBoundingClientRect().top]);
  return tops.find(([, top]) => top >= 0 && top < innerHeight) ?? tops.findLast(([, top]) => top < 0);
}

// The new page takes over the old one's folds, scrolling, focus and pointer.
function replacePage(html) {
  const page = element("page");
  const focused = document.activeElement;
  const [focusId, isSummary] = [focused.id || focused.parentElement?.id, focused.matches("summary")];
  const caret = focused.matches("input:not([type=checkbox])") && [focused.selectionStart, focused.selectionEnd];
  const scrolled = every(page, ".scroll[id]").map((part) => [part.id, part.scrollLeft, part.scrollTop]);
  const [height, [markId, markTop] = []] = [scrollY, landmark()];
  for (const fold of every(page, "details[id]")) if (fold.id in folds || fold.open !== fold.wasOpen) folds[fold.id] = fold.open;

  page.innerHTML = html;
  enliven(page.firstElementChild, states);
  for (const fold of every(page, "details[id]")) fold.open = fold.wasOpen = folds[fold.id] ?? fold.open;
  for (const [id, left, top] of scrolled) element(id)?.scrollTo(left, top);
  const focus = isSummary ? element(focusId)?.firstElementChild : focused.id && element(focused.id);
  if (focus) focus.focus({ preventScroll: true });
  if (focus && caret) focus.setSelectionRange(...caret);
  scrollTo(scrollX, height);
  if (height && element(markId)) scrollBy(0, element(markId).getBoundingClientRect().top - markTop);
  if (pointer) document.elementFromPoint(pointer.clientX, pointer.clientY)?.dispatchEvent(new PointerEvent("pointermove", pointer));
}

// A new page would end a drag, close a menu or drop a selection.
const MENU = CSS.supports("selector(:open)") ? "select:open" : "select:focus";
const isHeld = () => Boolean(pointer?.buttons || !getSelection().isCollapsed || document.querySelector(MENU));

function say(text, isWorking = false) {
  element("status").textContent = text;
  element("page").classList.toggle("working", isWorking);
}

// One page is built at a time. `isAsked` if the reader has just chosen other runs.
async function refresh(isAsked) {
  if (building || ticking || (!isAsked && isHeld())) return;
  building = true;
  try {
    const runs = await (await ask("runs")).json();
    listRuns(runs.map(([name]) => name));
    const choice = () => runs.filter(([name]) => boxes.get(name).checked);
    const [chosen, wanted] = [choice(), JSON.stringify(choice())];
    if (wanted !== shown && !ticking) {
      const query = new URLSearchParams(chosen.length < runs.length ? chosen.map(([name]) => ["run", name]) : []);
      const html = chosen.length ? await (await ask(`page?${query}`)).text() : "";
      if (wanted !== JSON.stringify(choice())) return void setTimeout(refresh, 0, true);
      if (!isAsked && isHeld()) return;
      replacePage(html);
      shown = wanted;
    }
    if (!ticking) say(chosen.length ? "" : runs.length ? "Choose a run." : "There are no runs yet.");
  } catch (error) {
    say(`The page could not be brought up to date: ${error.message}`);
  } finally {
    building = false;
  }
}

// A page that is slow to build is asked for less often, to leave the machine to the fit.
async function follow() {
  const began = Date.now();
  if (!document.hidden && innerWidth) await refresh();
  setTimeout(follow, Math.max(2000, Math.min(5 * (Date.now() - began), 60000)));
}

function followTheme() {
  const copy = () => document.documentElement.classList.toggle("dark", parent.document.body.matches(".dark-mode"));
  new MutationObserver(copy).observe(parent.document.body, { attributeFilter: ["class"] });
  copy();
}

export function render() {
  document.body.innerHTML = LAYOUT;
  document.querySelector("nav").addEventListener("change", ({ target }) => {
    if (target.id === "all") boxes.forEach((box) => (box.checked = target.checked));
    else element("all").checked = [...boxes.values()].every((box) => box.checked);
    say("Building the page…", true);
    clearTimeout(ticking);
    ticking = setTimeout(() => ((ticking = null), refresh(true)), PAUSE);
  });
  const track = ({ clientX, clientY, buttons, pointerType }) => (pointer = { clientX, clientY, buttons, pointerType, bubbles: true });
  for (const event of ["pointermove", "pointerdown", "pointerup"]) addEventListener(event, track);
  for (const event of ["pointerleave", "pointercancel"]) document.documentElement.addEventListener(event, () => (pointer = null));
  followTheme();
  follow();
}
