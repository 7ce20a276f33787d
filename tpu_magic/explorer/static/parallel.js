// Parallel coordinates: an axis for each varying parameter, then the score.
import { layOutAxes } from "./axes-layout.js";
import { Axis, paramAxis } from "./axis.js";
import { BrushAxis } from "./brush.js";
import { html, panel, refill, svg } from "./dom.js";
import { Plot, casedLine, colourLegend } from "./plot.js";
import { SHADES, shadeOf } from "./theme.js";

const WIDEST_FAN = 10;
const FEW = 300; // Up to this many lines are curved, and drawn one by one.

export class ParallelView {
  constructor(store) {
    this.store = store;
    this.plot = new Plot(store, "Each trial as a line through its parameters and its score");
    this.plot.trialAt = (x, y) => this.#trialAt(x, y);
    this.backdrop = html("canvas"); // All trials in grey. A brush does not redraw it.
    this.plot.canvas.before(this.backdrop);
    this.axisLayer = this.plot.front.appendChild(svg("g"));
    this.brushAxes = new Map();
    this.legend = html("span", { class: "tmx-legend" });
    this.hint = html("span", { class: "tmx-hint" });
    this.scroller = html("div", { class: "tmx-scroller" }, this.plot.element);
    this.element = panel(
      "parallel",
      "Parallel coordinates",
      [this.hint, this.legend],
      this.scroller,
    );
  }

  draw(palette, changes) {
    const { store, plot } = this;
    if (changes.has("trials")) {
      // Before anything varies, the constants at least show what was tried.
      this.columns = [...(store.varying.length ? store.varying : store.constants), store.score];
      if (store.ranked.length) this.#layOut(palette);
      else plot.fit();
      plot.explain(store.ranked.length ? "" : "No trial has finished yet");
    }
    if (!this.axes) return;
    if (changes.has("selection")) {
      for (const { column, axis, layout } of this.axes)
        this.brushAxes.get(column.key).draw(column, axis, layout);
      if (store.hasSelection && !this.hasBackdrop) this.#drawBackdrop(palette);
      this.backdrop.hidden = !store.hasSelection;
      this.#stroke(plot.clear(), store.selected, (shade) => palette.shades[shade]);
    }
    const heights = this.heights.get(store.highlighted);
    refill(plot.overlay, heights && casedLine("tmx-highlight", this.#path(heights)));
  }

  #layOut(palette) {
    const { store, plot, columns } = this;
    this.axes = columns.map((column) => ({
      column,
      axis:
        column.kind === "score"
          ? new Axis(store.ranked.map(column.cell), store.head.maximizes)
          : paramAxis(column, store.ranked),
    }));
    const available = this.scroller.clientWidth;
    let { width, height } = layOutAxes(this.axes, available);
    // The end with the score is in view. Axes would not keep still if this were done during a scan.
    const shares = new Map(store.importance.shares);
    const isSorted = width > available && store.head.finished && shares.size > 0;
    if (isSorted) {
      const share = ({ column }) => (column === store.score ? 2 : (shares.get(column.name) ?? 0));
      this.axes.sort((a, b) => share(a) - share(b));
      ({ width, height } = layOutAxes(this.axes, available));
    }
    Object.assign(plot.element.style, { minWidth: `${width}px`, height: `${height}px` });
    plot.fit();
    const hidden = isSorted ? "the parameters that matter least" : "more axes";
    const more = width > available ? `, and scroll left for ${hidden}` : "";
    this.hint.textContent = `Drag along an axis to select${more}`;
    const { top, bottom } = this.axes[0].layout;
    // Lines through one step fan out by rank, or the best trial's would hide all the others.
    const fan = Math.min(WIDEST_FAN, store.ranked.length - 1);
    const heightsOf = (trial, index) =>
      this.axes.map(({ column, axis }) => {
        const offset = axis.stepped ? fan * ((index + 0.5) / store.ranked.length - 0.5) : 0;
        return bottom - axis.place(column.cell(trial)) * (bottom - top) + offset;
      });
    this.heights = new Map(store.ranked.map((trial, index) => [trial, heightsOf(trial, index)]));
    this.curved = store.ranked.length <= FEW;
    this.hasBackdrop = false;
    refill(this.legend, colourLegend(palette));
    this.#placeAxes();
  }

  // Axes are kept, not rebuilt, so that a new trial does not end a drag or take the focus.
  #placeAxes() {
    const elements = this.axes.map(({ column: { key } }) => {
      if (!this.brushAxes.has(key))
        this.brushAxes.set(key, new BrushAxis(this.store, key, this.plot.element));
      return this.brushAxes.get(key).element;
    });
    for (const element of [...this.axisLayer.children])
      if (!elements.includes(element)) element.remove();
    elements.forEach((element, index) => {
      if (this.axisLayer.children[index] !== element)
        this.axisLayer.insertBefore(element, this.axisLayer.children[index] ?? null);
    });
  }

  #drawBackdrop(palette) {
    const { canvas } = this.plot;
    [this.backdrop.width, this.backdrop.height] = [canvas.width, canvas.height];
    this.#stroke(this.plot.clear(this.backdrop), this.store.ranked, () => palette.muted);
    this.hasBackdrop = true;
  }

  // Trials on a grid share most of their segments. Each is drawn once, in the best one's shade,
  // and the more crowded a gap is, the fainter its lines are.
  #stroke(context, trials, colourOf) {
    const segments = Array.from({ length: SHADES + 1 }, () => []);
    const drawn = new Set();
    const crowds = this.axes.map(() => 0);
    // Among thousands of lines, those that run within a few pixels of another add nothing.
    const grains = this.axes.map(({ axis }) =>
      axis.stepped ? 1 : 1 + Math.min(5, trials.length / 500),
    );
    for (const trial of trials) {
      const heights = this.heights.get(trial);
      for (let gap = 0; gap < heights.length - 1; gap++) {
        const key =
          (gap * 1024 + Math.round(heights[gap] / grains[gap])) * 1024 +
          Math.round(heights[gap + 1] / grains[gap + 1]);
        if (drawn.has(key)) continue;
        drawn.add(key);
        crowds[gap]++;
        segments[shadeOf(trial, this.store)].push([gap, heights]);
      }
    }
    if (this.curved) context.lineWidth = 1.25;
    for (let shade = SHADES; shade >= 0; shade--) {
      context.strokeStyle = colourOf(shade);
      for (const [gap, heights] of segments[shade]) {
        const [x0, x1] = [this.axes[gap].layout.x, this.axes[gap + 1].layout.x];
        const [y0, y1] = [heights[gap], heights[gap + 1]];
        context.globalAlpha = Math.min(0.7, Math.max(0.1, FEW / crowds[gap]));
        context.beginPath();
        context.moveTo(x0, y0);
        if (this.curved)
          context.bezierCurveTo(x0 + (x1 - x0) / 3, y0, x1 - (x1 - x0) / 3, y1, x1, y1);
        else context.lineTo(x1, y1);
        context.stroke();
      }
    }
  }

  #path(heights) {
    const steps = heights.map((y, index) => {
      const { x } = this.axes[index].layout;
      if (index === 0 || !this.curved) return `${index ? "L" : "M"}${x},${y}`;
      const third = (x - this.axes[index - 1].layout.x) / 3;
      return `C${x - 2 * third},${heights[index - 1]} ${x - third},${y} ${x},${y}`;
    });
    return steps.join("");
  }

  #trialAt(x, y) {
    const gap = (this.axes?.findIndex(({ layout }) => layout.x >= x) ?? 0) - 1;
    if (gap < 0) return undefined;
    const [x0, x1] = [this.axes[gap].layout.x, this.axes[gap + 1].layout.x];
    const along = (x - x0) / (x1 - x0);
    const eased = this.curved ? along * along * (3 - 2 * along) : along;
    let [nearest, least] = [undefined, 6];
    for (const trial of this.store.selected) {
      const heights = this.heights.get(trial);
      const distance = heights
        ? Math.abs(heights[gap] + eased * (heights[gap + 1] - heights[gap]) - y)
        : Infinity;
      if (distance < least) [nearest, least] = [trial, distance];
    }
    return nearest;
  }
}
