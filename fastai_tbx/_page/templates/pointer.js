// What the other scripts share: making elements, reading a series, and the note beside the pointer.
// A user's text only ever becomes a text node.

const every = (parent, selector) => [...parent.querySelectorAll(selector)];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// The steps and values that `packed` has put in an element's data-points.
function pointsOf(element) {
  if (element.points) return element.points;
  const [gaps, numbers] = element.dataset.points.split(" ");
  const values = new Float32Array(Uint8Array.from(atob(numbers), (letter) => letter.charCodeAt(0)).buffer);
  const steps = [];
  for (const stretch of gaps.split(",")) {
    const [gap, times = 1] = stretch.split("*").map(Number);
    for (let count = 0; count < times; count++) steps.push((steps.at(-1) ?? 0) + gap);
  }
  return (element.points = { steps, values });
}

// The place of the first of the sorted `steps` that is not below `step`, or else of the last.
function firstFrom(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearest(steps, step) {
  const place = firstFrom(steps, step);
  return place && step - steps[place - 1] <= steps[place] - step ? place - 1 : place;
}

// The fewest digits that give back the stored float32.
function exactly(value) {
  for (let digits = 1; digits < 10 && Number.isFinite(value); digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return Math.abs(short) < 1e9 ? String(short) : short.toExponential();
  }
  return String(value);
}

const whole = (count) => count.toLocaleString("en");

// The place of a pointer in `element`, as shares of its width and height.
function sharesIn(element, { clientX, clientY }) {
  const box = element.getBoundingClientRect();
  return [clamp((clientX - box.left) / box.width, 0, 1), clamp((clientY - box.top) / box.height, 0, 1)];
}

function hideTip(root) {
  root.querySelector(".tip")?.remove();
}

// Beside a mouse, and above a finger, which would cover it.
function showTip(root, { clientX, clientY, pointerType }, ...content) {
  hideTip(root);
  const tip = root.appendChild(make("div", { className: "tip", role: "status" }, ...content));
  const [page, { width, height }] = [root.getBoundingClientRect(), tip.getBoundingClientRect()];
  const left = clientX + 16 + width < page.right ? clientX + 16 : clientX - 16 - width;
  const top = pointerType === "touch" ? clientY - 40 - height : Math.min(clientY + 16, innerHeight - height - 4);
  tip.style.left = `${Math.max(left - page.left, 0)}px`;
  tip.style.top = `${Math.max(Math.max(top, 0) - page.top, 0)}px`;
}

// Call `point` as a mouse or a finger moves over `element`. A finger's note stays until the next touch.
function onPoint(root, element, point, leave = () => {}) {
  element.addEventListener("pointermove", point);
  element.addEventListener("pointerdown", point);
  const end = () => (hideTip(root), leave());
  element.addEventListener("pointercancel", end);
  element.addEventListener("pointerleave", ({ pointerType }) => {
    if (pointerType !== "touch") end();
    else root.addEventListener("pointerdown", end, { once: true, capture: true });
  });
}
