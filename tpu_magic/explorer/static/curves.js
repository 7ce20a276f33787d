// Learning curves of the selected trials, and of those that are running.
import { html, panel, refill } from "./dom.js";
import { counted, formatCount } from "./format.js";
import { Plot, REACH, casedLine, circlePath, placedTicks, wholeTicks } from "./plot.js";
import { numberScale } from "./scales.js";
import { scoreScale } from "./score-scale.js";
import { shadeOf } from "./theme.js";

const MOST_TRIALS = 50; // More than these cannot be told apart.
const MOST_POINTS = 400;
const MOST_OUTLINED = 6; // More running curves than these are drawn thin.
const DASH = [3, 3];

const withoutVal = (name) => name.replace(/^val_/, "");

// Evenly spaced points of a long curve, always with the last.
function thinnedOut(points) {
  const stride = Math.ceil(points.length / MOST_POINTS);
  return points.filter((_, index) => (points.length - 1 - index) % stride === 0);
}

export class CurvesView {
  constructor(store, redraw) {
    this.store = store;
    this.plot = new Plot(store, "Training and validation curves by epoch");
    this.plot.trialAt = (x, y) => this.#trialAt(x, y);
    this.marks = []; // The points drawn, as [x, y, trial].
    this.caption = html("span", { class: "tmx-hint" });
    this.chooser = html("select", {
      "aria-label": "Metric of the curves",
      onchange: () => {
        this.chosen = this.chooser.value;
        redraw();
      },
    });
    const key = (kind, text) => [html("span", { class: `tmx-key tmx-key-${kind}` }), text];
    this.runningKey = html("span", { class: "tmx-legend" }, key("running", "running"));
    const legend = html(
      "span",
      { class: "tmx-legend" },
      this.runningKey,
      key("solid", "validation"),
      key("dashed", "training"),
    );
    this.element = panel(
      "curves",
      "Learning curves",
      [this.chooser, this.caption, legend],
      this.plot.element,
    );
  }

  draw(palette, changes) {
    const { highlighted, detailed, running } = this.store;
    if (changes.has("trials")) this.plot.fit();
    if (changes.has("progress") || changes.has("selection") || detailed !== this.detailed)
      this.#drawTrials(palette);
    this.detailed = detailed;
    this.runningKey.hidden = !this.store.isLive;
    const outline = (trial, kind) =>
      this.#series(trial).map(({ points, dashed }) =>
        casedLine(kind, this.#path(points), dashed && DASH.join(" ")),
      );
    refill(
      this.plot.overlay,
      this.yScale && [
        !this.isCrowded && [...running.values()].map((trial) => outline(trial, "tmx-running")),
        (this.trials.includes(highlighted) ||
          (this.isCrowded && running.has(highlighted?.number))) &&
          outline(highlighted, "tmx-highlight"),
      ],
    );
  }

  #drawTrials(palette) {
    const { store, plot } = this;
    this.#offerMetrics();
    const withCurves = store.selected.filter((trial) => trial.longest);
    const cut = withCurves.length > MOST_TRIALS;
    const evenly = (_, index) =>
      withCurves[Math.round((index * (withCurves.length - 1)) / (MOST_TRIALS - 1))];
    this.trials = cut ? Array.from({ length: MOST_TRIALS }, evenly) : withCurves;
    this.caption.textContent = cut
      ? `${MOST_TRIALS} of ${formatCount(withCurves.length)} trials, best to worst`
      : counted(this.trials.length, "trial");
    const { detailed } = store;
    if (cut && withCurves.includes(detailed) && !this.trials.includes(detailed))
      this.trials.push(detailed);

    const context = plot.clear();
    this.marks = [];
    const growing = [...store.running.values()].flatMap((trial) => this.#series(trial));
    const curves = [...this.trials.flatMap((trial) => this.#series(trial)), ...growing];
    this.isCrowded = growing.length > MOST_OUTLINED;
    this.yScale = this.#scaleOf(curves);
    if (!this.yScale) return plot.explain("No curve to draw");
    const lastEpochs = curves.map(({ points }) => points.at(-1)[0]);
    this.xScale = numberScale([1, 2, ...lastEpochs], { linear: true, pad: 0.01 });
    plot.frame(wholeTicks(this.xScale, 6), placedTicks(this.yScale, 5), { xUnit: "epoch" });

    const few = this.trials.length <= 12;
    for (const trial of [...this.trials].reverse()) {
      context.strokeStyle = palette.shades[shadeOf(trial, store)];
      for (const { points, dashed } of this.#series(trial)) {
        context.setLineDash(dashed ? DASH : []);
        context.globalAlpha = few ? 0.9 : dashed ? 0.3 : 0.7;
        context.lineWidth = few ? 1.5 : 1;
        context.stroke(new Path2D(this.#path(points, (x, y) => this.marks.push([x, y, trial]))));
      }
    }
    if (!this.isCrowded) return;
    Object.assign(context, { strokeStyle: palette.running, lineWidth: 1 });
    for (const { points, dashed } of growing) {
      context.setLineDash(dashed ? DASH : []);
      context.globalAlpha = dashed ? 0.3 : 0.8;
      context.stroke(new Path2D(this.#path(points)));
    }
  }

  // Whole curves are judged, by their ends, since every curve starts far from its best.
  #scaleOf(curves) {
    const lists = curves
      .map(({ points }) => points.map(([, value]) => value).filter(Number.isFinite))
      .filter((values) => values.length);
    const samples = lists.flatMap((values) => [Math.min(...values), Math.max(...values)]);
    const rises = lists.filter((values) => values.at(-1) > values[0]).length > lists.length / 2;
    return lists.length ? scoreScale(lists.flat(), rises, { pad: 0.03, samples }) : null;
  }

  #trialAt(x, y) {
    const distance = (mark) => Math.hypot(mark[0] - x, mark[1] - y);
    const near = this.marks.filter((mark) => distance(mark) < REACH);
    return near.sort((a, b) => distance(a) - distance(b))[0]?.[2];
  }

  #offerMetrics() {
    const names = [...new Set([...this.store.curveNames].map(withoutVal))];
    const wanted = [this.chosen, withoutVal(this.store.head.metric ?? "loss"), names[0]];
    this.metric = wanted.find((name) => names.includes(name));
    if (names.length !== this.chooser.length) {
      refill(
        this.chooser,
        names.map((name) => html("option", { value: name }, name)),
      );
    }
    this.chooser.value = this.metric ?? "";
    this.chooser.hidden = !names.length;
  }

  #series(trial) {
    const series = (name, dashed) =>
      trial.curves(name).map((points) => ({ points: thinnedOut(points), dashed }));
    const both = [...series(this.metric, true), ...series(`val_${this.metric}`, false)];
    return both.filter(({ points }) => points.length);
  }

  // NaN and infinity leave a gap. A point with no neighbour is drawn as a small ring.
  #path(points, visit) {
    const isDrawn = (index) => Number.isFinite(points[index]?.[1]);
    const steps = points.map(([epoch, value], index) => {
      if (!isDrawn(index)) return "";
      const x = this.plot.x(this.xScale.place(epoch));
      const y = this.plot.y(this.yScale.place(value));
      visit?.(x, y);
      if (!isDrawn(index - 1) && !isDrawn(index + 1)) return circlePath(x, y, 2);
      return `${isDrawn(index - 1) ? "L" : "M"}${x.toFixed(1)},${y.toFixed(1)}`;
    });
    return steps.join("");
  }
}
