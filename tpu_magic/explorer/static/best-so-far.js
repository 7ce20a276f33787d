// Every score by trial number, and the line of the best so far.
import { html, panel } from "./dom.js";
import { placedTicks, wholeTicks } from "./plot.js";
import { numberScale } from "./scales.js";
import { Scatter } from "./scatter.js";
import { scoreScale } from "./score-scale.js";

export class BestSoFarView {
  constructor(store) {
    this.store = store;
    this.plot = new Scatter(store, "Each trial's score, and the best so far");
    this.caption = html("span", { class: "tmx-hint" });
    this.element = panel("best", "Best so far", this.caption, this.plot.element);
  }

  draw(palette, changes) {
    if (changes.has("trials")) this.#layOut();
    if (changes.has("selection")) this.plot.drawDots(palette);
    this.plot.ring();
  }

  #layOut() {
    const { store, plot } = this;
    this.caption.textContent = `${store.score.name} by trial`;
    plot.fit();
    const xScale = numberScale(store.trials.keys(), { linear: true, pad: 0.02 });
    const yScale = scoreScale(
      store.ranked.map((trial) => trial.score),
      store.head.maximizes,
      { pad: 0.05 },
    );
    if (store.scored) plot.frame(wholeTicks(xScale, 6), placedTicks(yScale, 5));
    else plot.explain("No trial has a score yet");
    plot.place((trial) => [plot.x(xScale.place(trial.number)), plot.y(yScale.place(trial.score))]);

    // From the best trial back in time: each record is the best of the trials before the next.
    const records = [];
    for (const [trial, spot] of plot.spots) {
      if (trial.breaks.length || !store.head.direction) continue;
      if (!records.length || trial.number < records[0].number)
        records.unshift({ number: trial.number, spot });
    }
    const steps = records.map(({ spot: [x, y] }, index) => (index ? `H${x}V${y}` : `M${x},${y}`));
    plot.line.setAttribute("d", steps.length ? `${steps.join("")}H${plot.x(1)}` : "");
  }
}
