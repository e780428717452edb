// A chart's exact values, and its zoom. The charts of one grid zoom together.

const MOST_DOTS = 40;
const NEAR = 0.06; // of the height of a chart, within which a run counts as pointed at
const STRETCHES = 500; // each is drawn as its lowest and highest point

function roundValues(low, high, least = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((factor) => (power * factor * 5 >= high - low) || factor === 10));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, count) => Number(((first + count) * gap).toPrecision(12)));
}

const label = (value) => (value && (Math.abs(value) >= 1e5 || Math.abs(value) < 1e-4) ? value.toExponential() : String(value)).replace("e+", "e");

class Axis {
  constructor(low, high, log = false) {
    Object.assign(this, { low, high, log, scale: log ? (value) => Math.log10(Math.max(value, 1e-300)) : (value) => value });
  }

  share(value) {
    return (this.scale(value) - this.scale(this.low)) / (this.scale(this.high) - this.scale(this.low));
  }

  ticks(least) {
    if (!this.log) return roundValues(this.low, this.high, least);
    return roundValues(this.scale(this.low), this.scale(this.high), 1).map((power) => Number(`1e${power}`));
  }
}

class Chart {
  constructor(root, card, zoom, state, redrawAll) {
    Object.assign(this, { root, card, zoom, state, redrawAll, plot: card.querySelector(".plot") });
    this.span = JSON.parse(card.dataset.span);
    this.range = JSON.parse(card.dataset.range);
    this.x = new Axis(...this.span);
    this.y = new Axis(...this.range, "log" in card.dataset);
    this.cursor = this.plot.appendChild(make("span", { className: "cursor", hidden: true }));
    this.addButtons();
    this.listen();
  }

  get lines() {
    return every(this.plot, ".series:not(.out)");
  }

  addButtons() {
    const button = (text, title, onclick) => make("button", { id: `${this.card.id}-${title.replaceAll(" ", "-")}`, type: "button", title, ariaLabel: title, onclick }, text);
    this.reset = button("reset", "Reset the zoom", () => (this.zoomTo(null), this.plot.focus({ preventScroll: true })));
    const buttons = [this.reset, button("+", "Zoom in", () => this.zoomBy(0.4)), button("−", "Zoom out", () => this.zoomBy(2.5))];
    if ("cut" in this.card.dataset) {
      this.uncut = button("all values", "Show all values", () => ((this.state.all = !this.state.all), this.draw()));
      buttons.splice(1, 0, this.uncut);
    }
    this.reset.hidden = true;
    this.card.querySelector(".legend").append(make("span", { className: "buttons" }, ...buttons));
  }

  listen() {
    const plot = Object.assign(this.plot, { tabIndex: 0, id: `${this.card.id}-plot` });
    const stepAt = (event) => this.x.low + sharesIn(plot, event)[0] * (this.x.high - this.x.low);
    const band = plot.appendChild(make("span", { className: "band", hidden: true }));
    let from = null; // the step at which a mouse began to drag
    const point = (event) => {
      const step = stepAt(event);
      if (event.type === "pointerdown" && event.pointerType !== "touch" && !event.button) {
        from = step;
        plot.setPointerCapture(event.pointerId);
      }
      band.hidden = from === null;
      const [left, right] = [from ?? step, step].map((end) => 100 * this.x.share(end)).sort((a, b) => a - b);
      Object.assign(band.style, { left: `${left}%`, width: `${right - left}%` });
      this.read(step, event);
    };
    const leave = () => ((this.cursor.hidden = band.hidden = true), (from = null), light(this.root, ""));
    onPoint(this.root, plot, point, leave);
    plot.onpointerup = (event) => {
      const isDrag = from !== null && band.offsetWidth > 5;
      if (isDrag) this.zoomTo([from, stepAt(event)].sort((a, b) => a - b));
      [from, band.hidden] = [null, true];
    };
    plot.ondblclick = () => this.zoomTo(null);
    plot.onblur = () => (hideTip(this.root), leave());
    plot.onkeydown = (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!move) return;
      event.preventDefault();
      const now = this.zoom.pointed ?? this.x.low;
      const next = this.lines.map(pointsOf).map(({ steps }) => steps[firstFrom(steps, move > 0 ? now + 1 : now) - (move < 0)]);
      const ahead = next.filter((step) => (step - now) * move > 0).sort((a, b) => (a - b) * move);
      const [step, box] = [clamp(ahead[0] ?? now, this.x.low, this.x.high), plot.getBoundingClientRect()];
      this.read(step, { clientX: box.left + this.x.share(step) * box.width, clientY: box.top });
    };
  }

  zoomBy(factor) {
    const { low, high } = this.x;
    const centre = this.zoom.pointed >= low && this.zoom.pointed <= high ? this.zoom.pointed : (low + high) / 2;
    this.zoomTo([centre + (low - centre) * factor, centre + (high - centre) * factor]);
  }

  zoomTo(ends) {
    const [first, last] = this.span;
    const width = ends ? Math.max(ends[1] - ends[0], 4) : Infinity;
    const low = ends && clamp((ends[0] + ends[1] - width) / 2, first, last - width);
    this.zoom.ends = width < last - first ? [low, low + width] : null;
    this.cursor.hidden = true;
    hideTip(this.root);
    this.redrawAll();
  }

  // A series with no point at that step gives its nearest one, and says so.
  read(wanted, event) {
    const distance = (step) => Math.abs(step - wanted) + (step < this.x.low || step > this.x.high ? 1e18 : 0);
    const closest = this.lines.map(pointsOf).map(({ steps }) => steps[nearest(steps, wanted)]);
    const [step] = closest.sort((a, b) => distance(a) - distance(b));
    if (step === undefined) return;
    const height = 1 - sharesIn(this.plot, event)[1];
    const readings = this.lines.map((line) => {
      const { steps, values } = pointsOf(line);
      const place = nearest(steps, step);
      const isOver = step < steps[0] || step > steps.at(-1);
      return { line, at: steps[place], value: values[place], gap: isOver || !Number.isFinite(values[place]) ? Infinity : Math.abs(this.y.share(values[place]) - height) };
    });
    const { line: closestLine, gap } = readings.reduce((a, b) => (b.gap < a.gap ? b : a));
    const pointed = gap < NEAR ? closestLine : null;
    if (closestLine.dataset.row) readings.sort((a, b) => b.value - a.value);
    const rows = readings.map(({ line, at, value }) =>
      make(
        "div",
        { className: line === pointed && line.dataset.row ? "pointed" : "" },
        make("i", { className: line.matches(".faint") ? "key faint" : "key", style: line.getAttribute("style") }),
        make("span", { className: "what" }, line.dataset.name),
        make("b", {}, exactly(value)),
        at === step ? "" : make("span", { className: "soft" }, `at ${whole(at)}`),
      ),
    );
    this.zoom.pointed = step;
    this.cursor.hidden = step < this.x.low || step > this.x.high;
    this.cursor.style.left = `${100 * this.x.share(step)}%`;
    light(this.root, pointed?.dataset.row ?? "");
    showTip(this.root, event, make("b", {}, `step ${whole(step)}`), make("div", { className: rows.length > 20 ? "many" : "" }, ...rows));
  }

  // The points that the zoom leaves in sight, and one more on each side.
  inSight(line) {
    const { steps, values } = pointsOf(line);
    const [first, last] = [Math.max(firstFrom(steps, this.x.low) - 1, 0), firstFrom(steps, this.x.high)];
    return { steps: steps.slice(first, last + 1), values: values.subarray(first, last + 1) };
  }

  // What is off the whole chart stays off a zoomed one, unless there is nothing else to see.
  fitHeight() {
    const valuesOf = (lines) => lines.flatMap((line) => [...this.inSight(line).values].filter(Number.isFinite));
    const tame = this.lines.filter((line) => !line.matches(".wild"));
    const near = this.state.all ? [] : valuesOf(tame).filter((value) => value >= this.range[0] && value <= this.range[1]);
    const values = Float64Array.from(near.length ? near : valuesOf(this.lines)).sort();
    const [low = 0, high = 1] = [values[0], values.at(-1)];
    if (low > 0 && high > 100 * low && (!near.length || "log" in this.card.dataset)) return new Axis(low / 1.3, high * 1.3, true);
    const room = 0.06 * (high - low) || 0.1 * Math.abs(high) || 1;
    return new Axis(low >= 0 ? Math.max(low - room, 0) : low - room, high + room);
  }

  drawLine(line) {
    const { steps, values } = this.inSight(line);
    const at = (place) => `${(1000 * this.x.share(steps[place])).toFixed(1)} ${(1000 - 1000 * clamp(this.y.share(values[place]), -10, 11)).toFixed(1)}`;
    const length = Math.ceil(steps.length / STRETCHES);
    let [path, dots, isBroken] = ["", "", true];
    for (let start = 0; start < steps.length; start += length) {
      let [lowest, highest, bad] = [start, start, start];
      for (let place = start; place < Math.min(start + length, steps.length); place++) {
        if (!Number.isFinite(values[place])) bad = place;
        else if (!(values[place] >= values[lowest])) lowest = place;
        if (values[place] > values[highest] || Number.isNaN(values[highest])) highest = place;
      }
      for (const place of [...new Set([lowest, highest, bad])].sort((a, b) => a - b)) {
        const isFinite = Number.isFinite(values[place]);
        if (isFinite) path += isBroken ? `M${at(place)}h0` : `L${at(place)}`;
        if (isFinite && steps.length <= MOST_DOTS) dots += `M${at(place)}h0`;
        isBroken = !isFinite;
      }
    }
    line.querySelector(".line").setAttribute("d", path);
    line.querySelector(".dots").setAttribute("d", dots);
  }

  // A chart that nobody has changed stays as it was sent.
  draw() {
    const isPlain = !this.zoom.ends && !this.state.all && !this.plot.querySelector(".series.out");
    if (isPlain && !this.isRedrawn) return;
    this.isRedrawn = true;
    this.x = new Axis(...(this.zoom.ends ?? this.span));
    this.y = isPlain ? new Axis(...this.range, "log" in this.card.dataset) : this.fitHeight();
    this.lines.forEach((line) => this.drawLine(line));
    const tick = (side, share, text) => make("span", { style: `${side}:${100 * share}%` }, text);
    const across = this.x.ticks(1).map((step) => tick("left", this.x.share(step), whole(step)));
    const up = this.y.ticks().map((value) => tick("bottom", this.y.share(value), make("span", {}, label(value))));
    this.plot.querySelector(".x-ticks").replaceChildren(...across);
    this.plot.querySelector(".y-ticks").replaceChildren(...up);
    for (const mark of every(this.plot, "[data-step]")) {
      const [left, bottom] = [this.x.share(+mark.dataset.step), mark.dataset.value ? this.y.share(+mark.dataset.value) : 0];
      Object.assign(mark.style, { left: `${100 * left}%`, bottom: `${100 * bottom}%` });
      mark.hidden = Math.min(left, bottom) < 0 || Math.max(left, bottom) > 1;
      mark.classList.toggle("late", left > 0.6);
    }
    this.card.querySelector(".log").textContent = this.y.log ? "log scale" : "";
    this.card.classList.toggle("uncut", Boolean(this.state.all));
    this.reset.hidden = !this.zoom.ends;
    if (this.uncut) this.uncut.ariaPressed = Boolean(this.state.all);
  }
}

// Light one run's row and curves, and dim the other curves. An empty `row` lights none.
function light(root, row) {
  if ((root.litRow ?? "") === row) return;
  root.litRow = row;
  for (const part of every(root, "tr[data-row], .series:not([data-row=''])")) {
    part.classList.toggle("lit", part.dataset.row === row);
    part.classList.toggle("dim", Boolean(row) && part.dataset.row !== row);
  }
}

// Returns a function that draws every chart again.
function enlivenCharts(root, stateOf) {
  const grids = every(root, ".grid").map((grid) => {
    const redraw = () => charts.forEach((chart) => chart.draw());
    const charts = every(grid, ".chart").map((card) => new Chart(root, card, stateOf(grid), stateOf(card), redraw));
    return redraw;
  });
  return () => grids.forEach((redraw) => redraw());
}
