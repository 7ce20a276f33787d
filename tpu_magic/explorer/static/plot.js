// A plotting surface: a canvas for the thousands of marks, under SVG for axes and highlights.
// Its owner gives it `trialAt(x, y)`, by which marks answer the pointer.
import { html, pointerIn, refill, svg } from "./dom.js";
import { textWidth } from "./names.js";
import { thinned } from "./scales.js";
import { SHADES } from "./theme.js";

export const REACH = 14; // How near, in pixels, the pointer must be to a mark.
export const SLANT = 50; // In degrees.

export const leftMargin = (yTicks) =>
  10 + Math.max(18, ...yTicks.map(({ label }) => textWidth(label)));

export class Plot {
  constructor(store, description) {
    this.store = store;
    this.column = undefined; // One more to name, beside the score, for the trial under the pointer.
    this.canvas = html("canvas", { role: "img", "aria-label": description });
    this.grid = svg("svg", { "aria-hidden": "true" });
    this.overlay = svg("g");
    this.front = svg("svg", {}, this.overlay);
    this.tip = html("div", { class: "tmx-tip", hidden: "" });
    this.element = html("div", { class: "tmx-plot" }, this.grid, this.canvas, this.front, this.tip);
    this.element.addEventListener("pointermove", (event) => this.#point(event));
    this.element.addEventListener("pointerleave", () => this.#point(null));
    this.element.addEventListener("click", (event) => {
      const trial = this.#trialUnder(event);
      if (trial) store.open(trial.number);
    });
  }

  // Fits the canvas to its box. Measuring forces a layout, so a brush does not do it.
  fit() {
    [this.width, this.height] = [this.element.clientWidth, this.element.clientHeight];
    this.ratio = Math.min(devicePixelRatio, 2);
    [this.canvas.width, this.canvas.height] = [this.width * this.ratio, this.height * this.ratio];
  }

  // Returns the context of an empty canvas, in CSS pixels.
  clear(canvas = this.canvas) {
    const context = canvas.getContext("2d");
    context.setTransform(this.ratio, 0, 0, this.ratio, 0, 0);
    context.clearRect(0, 0, this.width, this.height);
    context.globalAlpha = 1;
    context.lineWidth = 1 / this.ratio; // Lines of one device pixel draw several times faster.
    return context;
  }

  // Draws the axes. Ticks are `{ place, label }`; afterwards `x` and `y` turn places into pixels.
  // With `slantRoom`, the labels below are slanted, and get that many more pixels.
  frame(xTicks, yTicks, { xUnit, slantRoom = 0 } = {}) {
    const left = leftMargin(yTicks);
    const [right, top, bottom] = [this.width - 10, 6, this.height - 20 - slantRoom];
    this.x = (place) => left + place * (right - left);
    this.y = (place) => bottom - place * (bottom - top);
    const labelled = xTicks.map((tick) => ({ ...tick }));
    if (xUnit) labelled[0].label = `${xUnit} ${labelled[0].label}`;
    const room = ({ label }) => (slantRoom ? 11 : textWidth(label) + 4) / (right - left);
    const below = ({ place, label }) => {
      if (slantRoom) {
        const transform = `translate(${this.x(place) + 3},${bottom + 10}) rotate(-${SLANT})`;
        return svg("text", { transform, "text-anchor": "end" }, label);
      }
      const x = Math.min(this.x(place), this.width - textWidth(label) / 2);
      return svg("text", { x, y: bottom + 14, "text-anchor": "middle" }, label);
    };
    refill(
      this.grid,
      yTicks.map(({ place, label }) => [
        svg("line", {
          class: "tmx-gridline",
          x1: left,
          x2: right,
          y1: this.y(place),
          y2: this.y(place),
        }),
        svg("text", { x: left - 6, y: this.y(place) + 3.5, "text-anchor": "end" }, label),
      ]),
      svg("line", { class: "tmx-baseline", x1: left, x2: right, y1: bottom, y2: bottom }),
      thinned(labelled, room).map(below),
    );
  }

  // Says why there is nothing to draw.
  explain(reason) {
    refill(
      this.grid,
      svg("text", { x: this.width / 2, y: this.height / 2, "text-anchor": "middle" }, reason),
    );
  }

  #trialUnder(event) {
    return event && !event.target.closest(".tmx-axis")
      ? this.trialAt(...pointerIn(this.element, event))
      : undefined;
  }

  #point(event) {
    const trial = this.#trialUnder(event);
    this.store.hover(trial?.number);
    this.tip.hidden = !trial;
    this.element.style.cursor = trial ? "pointer" : "";
    if (!trial) return;
    const [x, y] = pointerIn(this.element, event);
    const { score } = this.store;
    const facts =
      trial.rank === undefined
        ? [`${trial.status} ${trial.stop ?? ""}`]
        : [score, this.column].filter(Boolean).map((c) => `${c.name} ${c.cell(trial).label}`);
    this.tip.textContent = [`Trial ${trial.number}`, ...facts].join(" · ");
    this.tip.style.left = `${Math.max(0, Math.min(x + 10, this.width - this.tip.offsetWidth))}px`;
    this.tip.style.top = `${y - 30}px`;
  }
}

export const placedTicks = (scale, count) =>
  scale.ticks(count).map(({ value, label }) => ({ label, place: scale.place(value) }));

// Ticks for things that are counted, such as epochs.
export const wholeTicks = (scale, count) =>
  placedTicks(scale, count).filter((tick) => Number.isInteger(Number(tick.label)));

export const circlePath = (x, y, r) =>
  `M${x - r},${y}a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0`;

// A rim in the background's colour sets the line apart from others, whatever hues a reader sees.
export const casedLine = (kind, d, dashes) => [
  svg("path", { class: "tmx-casing", d }),
  svg("path", { class: kind, d, "stroke-dasharray": dashes }),
];

export function colourLegend(palette) {
  const ramp = `background: linear-gradient(to right, ${palette.shades.slice(0, SHADES)})`;
  return ["best", html("span", { class: "tmx-ramp", style: ramp }), "worst"];
}
