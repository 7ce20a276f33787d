// Every score by trial number, and the line of the best so far.
import { html, panel, svg } from "./dom.js";
import { Plot, placedTicks, wholeTicks } from "./plot.js";
import { numberScale } from "./scales.js";

export class BestSoFarView {
  constructor(store) {
    this.store = store;
    this.plot = new Plot(store, "Each trial's score, and the best so far");
    this.record = this.plot.front.insertBefore(
      svg("path", { class: "tmx-record" }),
      this.plot.overlay,
    );
    this.caption = html("span", { class: "tmx-hint" });
    this.element = panel("best", "Best so far", this.caption, this.plot.element);
  }

  draw(palette, changes) {
    const { store, plot } = this;
    if (changes.has("selection")) {
      const context = plot.begin();
      if (changes.has("trials")) this.#layOut();
      if (this.spot) plot.scatter(context, palette, this.spot);
    }
    plot.ring(this.spot);
  }

  #layOut() {
    const { store, plot } = this;
    this.caption.textContent = `${store.score.name} by trial`;
    this.spot = null;
    this.record.setAttribute("d", "");
    if (!store.scored) return plot.explain("No trial has a score yet");
    const xScale = numberScale(store.trials.keys(), { linear: true, pad: 0.02 });
    const yScale = numberScale(
      store.ranked.map((trial) => trial.score),
      { pad: 0.05 },
    );
    plot.frame(wholeTicks(xScale, 6), placedTicks(yScale, 5));
    this.spot = (trial) => [plot.x(xScale.place(trial.number)), plot.y(yScale.place(trial.score))];

    let [path, record] = ["", Infinity];
    for (const trial of store.ranked.slice(0, store.scored).sort((a, b) => a.number - b.number)) {
      if (trial.rank > record) continue;
      record = trial.rank;
      const [x, y] = this.spot(trial);
      path += path ? `H${x}V${y}` : `M${x},${y}`;
    }
    this.record.setAttribute("d", `${path}H${plot.x(1)}`);
  }
}
