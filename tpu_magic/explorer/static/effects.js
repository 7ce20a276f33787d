// Each parameter's effect on the score: every trial, and for each value the median and the best.
// Scores of other epochs cannot share the scale, so pruned trials stand in order beyond its bad end.
import { paramAxis } from "./axis.js";
import { html, panel, refill, svg } from "./dom.js";
import { breakable, distinctLabels, textWidth } from "./names.js";
import { SLANT, leftMargin, placedTicks } from "./plot.js";
import { Scatter } from "./scatter.js";
import { scoreScale } from "./score-scale.js";

const CARD_HEIGHT = 120;
const [SCORED_PART, PRUNED_PART] = [0.55, 0.35]; // Of a card's height, where it has both.
const LONGEST_LABEL = 18;
const MOST_IN_A_CARD = 12; // A parameter with more values gets a row to itself.

export class EffectsView {
  constructor(store) {
    this.store = store;
    this.cards = new Map();
    this.shown = [];
    this.body = html("div", { class: "tmx-cards" });
    const legend = html(
      "span",
      { class: "tmx-legend" },
      html("span", { class: "tmx-key tmx-key-solid" }),
      "median",
      html("span", { class: "tmx-key-peak" }),
      "best of each value",
    );
    this.element = panel("effects", "Effect on the score", legend, this.body);
  }

  draw(palette, changes) {
    const { store } = this;
    if (changes.has("trials")) {
      const shares = new Map(store.importance.shares);
      const columns = store.scored ? [...store.varying] : [];
      columns.sort((a, b) => (shares.get(b.name) ?? 0) - (shares.get(a.name) ?? 0));
      for (const column of columns)
        if (!this.cards.has(column)) this.cards.set(column, new EffectCard(store, column));
      this.shown = columns.map((column) => this.cards.get(column));
      const nothing = html(
        "div",
        { class: "tmx-note" },
        "This needs scored trials that differ in a parameter.",
      );
      for (const card of this.shown) card.takeRoom();
      refill(this.body, this.shown.length ? this.shown.map((card) => card.element) : nothing);
      this.yScale = outcomeScale(store);
    }
    for (const card of this.shown) card.draw(palette, changes, this.yScale);
  }
}

function outcomeScale({ ranked, head }) {
  const scores = ranked.map((trial) => trial.score);
  const scale = scoreScale(scores, head.maximizes, { pad: 0.06 });
  const pruned = ranked.filter(({ status }) => status === "pruned");
  const order = new Map(pruned.map((trial, index) => [trial, (index + 0.5) / pruned.length]));
  const toBad = (place) => (head.maximizes ? 1 - place : place);
  const ofScore = (place) => toBad((pruned.length ? SCORED_PART : 1) * toBad(place));
  const ofPruned = (share) => toBad(1 - PRUNED_PART * (1 - share));
  const ticks = placedTicks(scale, pruned.length ? 3 : 4).map(({ label, place }) => ({
    label,
    place: ofScore(place),
  }));
  return {
    pruned,
    ticks: pruned.length ? [...ticks, { label: "pruned", place: ofPruned(0.5) }] : ticks,
    place: (trial) =>
      order.has(trial) ? ofPruned(order.get(trial)) : ofScore(scale.place(trial.score)),
  };
}

class EffectCard {
  constructor(store, column) {
    this.store = store;
    this.column = column;
    this.plot = new Scatter(store, `The score by ${column.name}`);
    this.peaks = this.plot.line.parentNode.insertBefore(
      svg("path", { class: "tmx-peak" }),
      this.plot.line,
    );
    const name = html("div", { class: "tmx-card-name" }, breakable(column.name));
    this.element = html("div", { class: "tmx-card" }, name, this.plot.element);
  }

  // Before any card measures itself, since one that takes a whole row moves the others.
  takeRoom() {
    this.axis = paramAxis(this.column, this.store.ranked);
    this.element.classList.toggle("tmx-whole-row", this.axis.labelCount > MOST_IN_A_CARD);
  }

  draw(palette, changes, yScale) {
    const { plot } = this;
    if (changes.has("trials")) this.#layOut(yScale);
    if (changes.has("selection")) {
      plot.drawDots(palette);
      this.#sumUp();
    }
    plot.ring();
  }

  #layOut(yScale) {
    const { plot, column, axis } = this;
    const ticks = axis.ticks(3);
    // Steps stand evenly apart, whatever their values, to leave room for their dots.
    const steps = new Map(ticks.map(({ cell }, index) => [cell.id, (index + 0.5) / ticks.length]));
    const placeOf = (cell) => (axis.stepped ? steps.get(cell.id) : axis.place(cell));
    this.stretches = axis.stepped
      ? ticks.map((_, index) => [index / ticks.length, (index + 1) / ticks.length])
      : axis.stretches;
    const labels = distinctLabels(
      ticks.map(({ label }) => label),
      LONGEST_LABEL,
    );
    const xTicks = ticks.map(({ cell }, index) => ({ label: labels[index], place: placeOf(cell) }));
    this.#frame(xTicks, yScale.ticks);

    this.stretchOf = new Map();
    // Trials with one value are spread sideways by their number, so they keep still as others come.
    const spread = axis.stepped ? Math.min(0.2, 0.5 / ticks.length) : 0;
    plot.place((trial) => {
      const place = placeOf(column.cell(trial));
      const offset = (((trial.number * 0.618034) % 1) - 0.5) * spread;
      const stretch = this.stretches.findIndex(([, to]) => place < to);
      this.stretchOf.set(trial, Math.max(0, stretch));
      return [plot.x(place + offset), plot.y(yScale.place(trial))];
    }, yScale.pruned);
  }

  // Labels are slanted where some would otherwise be left out.
  #frame(xTicks, yTicks) {
    const { plot } = this;
    const length = plot.element.clientWidth - leftMargin(yTicks) - 10;
    const widths = xTicks.map(({ label }) => textWidth(label));
    const crowds = (tick, index) =>
      index > 0 &&
      (tick.place - xTicks[index - 1].place) * length < (widths[index] + widths[index - 1]) / 2 + 4;
    const rise = widths.reduce((a, b) => Math.max(a, b), 0) * Math.sin((SLANT * Math.PI) / 180);
    const slantRoom = xTicks.some(crowds) ? Math.max(1, Math.round(rise) - 4) : 0;
    plot.element.style.height = `${CARD_HEIGHT + slantRoom}px`;
    plot.fit();
    plot.frame(xTicks, yTicks, { slantRoom });
  }

  // Marks the selection's median and best for each value or, where values are many, each stretch.
  #sumUp() {
    const { plot } = this;
    const groups = this.stretches.map(() => []);
    for (const trial of this.store.selected) groups[this.stretchOf.get(trial)]?.push(trial); // Best first.
    const [bars, peaks] = [[], []];
    groups.forEach((trials, index) => {
      if (!trials.length) return;
      const [from, to] = this.stretches[index];
      const [centre, half] = [(from + to) / 2, Math.min(0.14, 0.38 * (to - from))];
      const heightOf = (index) => plot.spots.get(trials[index])[1];
      const median = (heightOf((trials.length - 1) >> 1) + heightOf(trials.length >> 1)) / 2;
      bars.push(`M${plot.x(centre - half)},${median}H${plot.x(centre + half)}`);
      peaks.push(`M${plot.spots.get(trials[0])}m0,-6l6,6l-6,6l-6,-6z`);
    });
    plot.line.setAttribute("d", bars.join(""));
    this.peaks.setAttribute("d", peaks.join(""));
  }
}
