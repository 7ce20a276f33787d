// What the parameters do: their ranking, which Python computes, and each one's effect on the score.
import { html, panel, refill } from "./dom.js";
import { placedTicks } from "./plot.js";
import { numberScale, paramAxis } from "./scales.js";
import { Scatter } from "./scatter.js";

const STRETCHES = 6;

export class ImportanceView {
  constructor(store) {
    this.store = store;
    this.body = html("div");
    this.element = panel("importance", "Parameter importance", null, this.body);
  }

  draw(_palette, changes) {
    if (!changes.has("trials")) return;
    const { shares, note } = this.store.importance;
    const bar = ([name, share]) => [
      html("span", { class: "tmx-clipped", title: name }, name),
      html("span", { class: "tmx-track" }, html("span", { style: `width: ${100 * share}%` })),
      html("span", { class: "tmx-figure" }, `${Math.round(100 * share)}%`),
    ];
    refill(
      this.body,
      html("div", { class: "tmx-shares" }, shares.map(bar)),
      html("div", { class: "tmx-note" }, note),
    );
  }
}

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
    );
    this.element = panel("effects", "Effect on the score", legend, this.body);
  }

  draw(palette, changes) {
    const { store } = this;
    if (changes.has("trials")) {
      const shares = new Map(store.importance.shares);
      const columns = store.scored ? store.varying : [];
      columns.sort((a, b) => (shares.get(b.name) ?? 0) - (shares.get(a.name) ?? 0));
      for (const column of columns)
        if (!this.cards.has(column)) this.cards.set(column, new EffectCard(store, column));
      this.shown = columns.map((column) => this.cards.get(column));
      const nothing = html(
        "div",
        { class: "tmx-note" },
        "This needs scored trials that differ in a parameter.",
      );
      refill(this.body, this.shown.length ? this.shown.map((card) => card.element) : nothing);
      this.yScale = numberScale(
        store.ranked.map((trial) => trial.score),
        { pad: 0.06 },
      );
    }
    for (const card of this.shown) card.draw(palette, changes, this.yScale);
  }
}

class EffectCard {
  constructor(store, column) {
    this.store = store;
    this.column = column;
    this.plot = new Scatter(store, `The score by ${column.name}`);
    const name = html(
      "div",
      { class: "tmx-card-name tmx-clipped", title: column.name },
      column.name,
    );
    this.element = html("div", { class: "tmx-card" }, this.plot.element, name);
  }

  draw(palette, changes, yScale) {
    const { plot } = this;
    if (changes.has("trials")) this.#layOut(yScale);
    if (changes.has("selection")) {
      plot.drawDots(palette);
      plot.line.setAttribute("d", this.#medianPath(yScale));
    }
    plot.ring();
  }

  #layOut(yScale) {
    const { store, plot, column } = this;
    const axis = paramAxis(column, store.ranked);
    const ticks = axis.ticks(3);
    // Steps stand evenly apart, whatever their values, to leave room for their dots.
    const steps = new Map(ticks.map(({ place }, index) => [place, (index + 0.5) / ticks.length]));
    const spaced = (place) => (axis.stepped ? steps.get(place) : place);
    plot.fit();
    plot.frame(
      ticks.map((tick) => ({ ...tick, place: spaced(tick.place) })),
      placedTicks(yScale, 4),
    );
    this.groups = axis.stepped ? ticks.length : STRETCHES;
    this.groupByRank = new Uint16Array(store.scored);
    // Trials with one value are spread sideways by their number, so they keep still as others come.
    const spread = axis.stepped ? Math.min(0.2, 0.5 / this.groups) : 0;
    plot.place((trial) => {
      const place = spaced(axis.place(column.cell(trial)));
      const offset = (((trial.number * 0.618034) % 1) - 0.5) * spread;
      this.groupByRank[trial.rank] = Math.floor(place * this.groups);
      return [plot.x(place + offset), plot.y(yScale.place(trial.score))];
    });
  }

  // A bar at the selection's median for each value or, where values are many, for each stretch.
  #medianPath(yScale) {
    const { plot } = this;
    const groups = Array.from({ length: this.groups }, () => []);
    for (const { rank, score } of this.store.selected) {
      if (rank !== undefined) groups[this.groupByRank[rank]].push(score); // In order already.
    }
    const half = Math.min(0.14, 0.38 / this.groups);
    const bars = groups.map((scores, index) => {
      if (!scores.length) return "";
      const centre = (index + 0.5) / this.groups;
      const median = scores[(scores.length - 1) >> 1] / 2 + scores[scores.length >> 1] / 2;
      return `M${plot.x(centre - half)},${plot.y(yScale.place(median))}H${plot.x(centre + half)}`;
    });
    return bars.join("");
  }
}
