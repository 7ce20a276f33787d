// Everything about one trial.
import { html, panel, refill } from "./dom.js";
import { formatCount, formatNumber, formatSeconds } from "./format.js";

export class DetailView {
  constructor(store) {
    this.store = store;
    this.badges = html("span", { class: "tmx-badges" });
    this.body = html("div", { class: "tmx-detail-body", tabindex: 0 });
    this.element = panel("detail", "Trial", this.badges, this.body);
    this.title = this.element.querySelector(".tmx-panel-title");
  }

  draw() {
    const { detailed: trial, scored } = this.store;
    this.title.textContent = trial ? `Trial ${trial.number}` : "Trial";
    refill(
      this.badges,
      trial && html("span", { class: `tmx-badge tmx-${trial.status}` }, trial.status),
      trial?.rank !== undefined &&
        html(
          "span",
          { class: "tmx-hint" },
          `rank ${formatCount(trial.rank + 1)} of ${formatCount(scored)}`,
        ),
    );
    // Redrawing the same trial would undo the reader's scrolling and their selected text.
    if (this.body.firstChild && trial === this.trial && trial?.epochs === this.epochs) return;
    [this.trial, this.epochs] = [trial, trial?.epochs];
    refill(
      this.body,
      trial ? describeTrial(trial) : html("div", { class: "tmx-note" }, "No trial to show."),
    );
  }
}

function describeTrial(trial) {
  const times = [
    ["epochs", trial.epochs ? String(trial.epochs) : ""],
    ["duration", formatSeconds(trial.duration)],
    ["compile", formatSeconds(trial.compile)],
    ["training", formatSeconds(trial.train)],
  ];
  const remarks = [
    ...trial.notices,
    ...(trial.ordinary ? [`Not on the fast path: ${trial.ordinary}`] : []),
  ];
  return [
    trial.error && html("div", { class: "tmx-error" }, trial.error),
    trial.traceback && html("pre", { class: "tmx-traceback" }, trial.traceback),
    html(
      "div",
      { class: "tmx-lists" },
      pairList(
        "Parameters",
        [...trial.params].map(([name, cell]) => [name, cell.label]),
      ),
      pairList(
        "Metrics",
        [...trial.metrics].map(([name, value]) => [name, formatNumber(value, 5)]),
      ),
      pairList(
        "Time",
        times.filter(([, text]) => text),
      ),
    ),
    remarks.length > 0 && [
      html("div", { class: "tmx-label" }, "Notices"),
      remarks.map((remark) => html("div", { class: "tmx-remark" }, remark)),
    ],
  ];
}

function pairList(title, pairs) {
  const entries = pairs.map(([name, text]) =>
    html("div", { class: "tmx-pair" }, html("span", {}, name), html("span", {}, text)),
  );
  return pairs.length > 0 && html("div", {}, html("div", { class: "tmx-label" }, title), entries);
}
