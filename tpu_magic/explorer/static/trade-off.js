// The score against another column, with the front of the possible winners that none beats in both.
import { TRIAL_COLUMN } from "./columns.js";
import { html, panel, refill } from "./dom.js";
import { placedTicks } from "./plot.js";
import { numberScale } from "./scales.js";
import { Scatter } from "./scatter.js";
import { scoreScale } from "./score-scale.js";

const FIRST_CHOICES = ["weight_count", "duration"];

export class TradeOffView {
  constructor(store, redraw) {
    this.store = store;
    this.plot = new Scatter(store, "Each trial's score against another column, and the front");
    const choose = (field) => (event) => {
      this[field] = event.target.value;
      if (field === "heading") this.direction = undefined;
      redraw();
    };
    this.columns = html("select", { "aria-label": "Column", onchange: choose("heading") });
    this.directions = html(
      "select",
      { "aria-label": "Better direction", onchange: choose("direction") },
      html("option", { value: "min" }, "lower is better"),
      html("option", { value: "max" }, "higher is better"),
    );
    this.caption = html("span", { class: "tmx-hint" });
    const tools = [this.columns, this.directions, this.caption];
    this.element = panel("trade-off", "Trade-off", tools, this.plot.element);
  }

  draw(palette, changes) {
    if (changes.has("trials")) this.#layOut();
    if (changes.has("selection")) this.plot.drawDots(palette);
    this.plot.ring();
  }

  #layOut() {
    const { store, plot } = this;
    const scored = store.ranked.slice(0, store.scored);
    const column = (plot.column = this.#column(scored));
    const valueOf = (trial) => column?.cell(trial).number ?? NaN;
    const maximizes = this.directions.value === "max";
    const xScale =
      column?.kind === "metric"
        ? scoreScale(scored.map(valueOf), maximizes, { pad: 0.03 })
        : numberScale(scored.map(valueOf), { pad: 0.03 });
    const scores = scored.map((trial) => trial.score);
    const yScale = scoreScale(scores, store.head.maximizes, { pad: 0.05 });
    plot.fit();
    if (column) plot.frame(placedTicks(xScale, 6), placedTicks(yScale, 5));
    else plot.explain("No trial has a score yet");
    plot.place((trial) => [
      Number.isNaN(valueOf(trial)) ? NaN : plot.x(xScale.place(valueOf(trial))),
      plot.y(yScale.place(trial.score)),
    ]);

    const sign = maximizes ? -1 : 1;
    const rivals = store.head.direction ? scored.filter((trial) => trial.canWin) : [];
    const front = frontOf(rivals, (trial) => sign * valueOf(trial));
    const spots = front.map((trial) => plot.spots.get(trial)).reverse();
    const steps = spots.map(([x, y], index) => (index ? `H${x}V${y}` : `M${x},${y}`));
    plot.line.setAttribute("d", steps.join(""));
    this.element.dataset.front = front.map((trial) => trial.number).join(" ");
    this.caption.textContent = `against ${store.score.name}; the line joins the best trade-offs`;
  }

  #column(scored) {
    const { columns, head } = this.store;
    const offered = columns.filter(
      (column) =>
        column !== TRIAL_COLUMN &&
        column.key !== `metric:${head.metric}` &&
        scored.some((trial) => column.cell(trial).number !== null),
    );
    const headings = offered.map((column) => column.heading);
    const varies = (heading) => {
      const { cell } = offered[headings.indexOf(heading)] ?? {};
      return cell && scored.some((trial) => cell(trial).number !== cell(scored[0]).number);
    };
    const constrained = head.constraints.map(([heading]) => heading);
    const heading = headings.includes(this.heading)
      ? this.heading
      : ([...constrained, ...FIRST_CHOICES].find(varies) ?? headings[0]);
    // Refilling an open menu would close it.
    if (headings.join() !== this.offered) {
      this.offered = headings.join();
      refill(
        this.columns,
        headings.map((each) => html("option", { value: each }, each)),
      );
    }
    this.columns.value = heading;
    this.directions.value = this.direction ?? (head.higher.includes(heading) ? "max" : "min");
    return offered[headings.indexOf(heading)];
  }
}

// `scored` comes best first, so a trial is on the front if it costs less than all before it.
function frontOf(scored, cost) {
  const front = [];
  for (const trial of scored.filter((each) => !Number.isNaN(cost(each)))) {
    while (front.at(-1)?.score === trial.score && cost(trial) < cost(front.at(-1))) front.pop();
    const last = front.at(-1);
    const isTwin = last?.score === trial.score && cost(last) === cost(trial);
    if (!last || isTwin || cost(trial) < cost(last)) front.push(trial);
  }
  return front;
}
