// A plotting surface: a canvas for the thousands of marks, under SVG for axes and highlights.
import { html, pointerIn, refill, svg } from "./dom.js";
import { shortened } from "./format.js";
import { thinned } from "./scales.js";
import { SHADES, shadeOf } from "./theme.js";

const REACH = 14; // How near, in pixels, the pointer must be to a mark.

export class Plot {
  constructor(store, description) {
    this.store = store;
    this.canvas = html("canvas", { role: "img", "aria-label": description });
    this.grid = svg("svg", { "aria-hidden": "true" });
    this.overlay = svg("g");
    this.front = svg("svg", {}, this.overlay);
    this.tip = html("div", { class: "tmx-tip", hidden: "" });
    this.element = html("div", { class: "tmx-plot" }, this.grid, this.canvas, this.front, this.tip);
    this.marks = []; // [x, y, trial], for finding what is under the pointer.
    this.element.addEventListener("pointermove", (event) => this.#point(event));
    this.element.addEventListener("pointerleave", () => this.#point(null));
    this.element.addEventListener("click", (event) => {
      const trial = this.#trialUnder(event);
      if (trial) store.open(trial.number);
    });
  }

  // Clears the canvas and fits it to its box. Returns its context, in CSS pixels.
  begin() {
    [this.width, this.height] = [this.element.clientWidth, this.element.clientHeight];
    const ratio = Math.min(devicePixelRatio, 2);
    [this.canvas.width, this.canvas.height] = [this.width * ratio, this.height * ratio];
    this.marks = [];
    const context = this.canvas.getContext("2d");
    context.scale(ratio, ratio);
    this.hairline = 1 / ratio; // Lines of one device pixel draw several times faster.
    return context;
  }

  // Draws the axes. Ticks are `{ place, label }`; afterwards `x` and `y` turn places into pixels.
  frame(xTicks, yTicks) {
    const left = 12 + 6.2 * Math.max(3, ...yTicks.map((tick) => tick.label.length));
    const [right, top, bottom] = [this.width - 10, 6, this.height - 20];
    this.x = (place) => left + place * (right - left);
    this.y = (place) => bottom - place * (bottom - top);
    const room = Math.max(44, (right - left) / xTicks.length);
    const labelled = xTicks.map((tick) => ({ ...tick, label: shortened(tick.label, room) }));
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
      thinned(labelled, (tick) => (6 * tick.label.length + 4) / (right - left)).map(
        ({ place, label }) => {
          const x = Math.min(this.x(place), this.width - 3.1 * label.length);
          return svg("text", { x, y: bottom + 14, "text-anchor": "middle" }, label);
        },
      ),
    );
  }

  // Says why there is nothing to draw.
  explain(reason) {
    refill(
      this.grid,
      svg("text", { x: this.width / 2, y: this.height / 2, "text-anchor": "middle" }, reason),
    );
  }

  // A dot for each scored trial at `spot(trial)`, grey outside the selection, the best on top.
  scatter(context, palette, spot) {
    const { store } = this;
    const many = store.scored > 400;
    const radius = many ? 1.25 : 3;
    const draw = (trials, colourOf, isMark) => {
      let colour;
      for (let i = trials.length - 1; i >= 0; i--) {
        const trial = trials[i];
        if (trial.rank === undefined) continue;
        const [x, y] = spot(trial);
        if (colourOf(trial) !== colour) context.fillStyle = colour = colourOf(trial);
        if (many) context.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
        else context.fill(new Path2D(circlePath(x, y, radius)));
        if (isMark) this.marks.push([x, y, trial]);
      }
    };
    if (store.hasSelection) draw(store.ranked, () => palette.muted, false);
    context.globalAlpha = 0.85;
    draw(store.selected, (trial) => palette.shades[shadeOf(trial, store)], true);
  }

  // Rings the highlighted trial's dot.
  ring(spot) {
    const trial = this.store.highlighted;
    const shown = spot && trial?.rank !== undefined;
    refill(
      this.overlay,
      shown && svg("path", { class: "tmx-highlight", d: circlePath(...spot(trial), 5.5) }),
    );
  }

  trialAt(x, y) {
    let [nearest, least] = [undefined, REACH ** 2];
    for (const [markX, markY, trial] of this.marks) {
      const distance = (markX - x) ** 2 + (markY - y) ** 2;
      if (distance <= least) [nearest, least] = [trial, distance];
    }
    return nearest;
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
    const outcome =
      trial.rank === undefined ? trial.status : `${score.name} ${score.cell(trial).label}`;
    this.tip.textContent = `Trial ${trial.number} · ${outcome}`;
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

export function colourLegend(palette) {
  const ramp = `background: linear-gradient(to right, ${palette.shades.slice(0, SHADES)})`;
  return ["best", html("span", { class: "tmx-ramp", style: ramp }), "worst"];
}
