// Everything about one trial.
import { withCode } from "./advice.js";
import { html, panel, refill } from "./dom.js";
import { formatCount, formatSeconds, formatSpread } from "./format.js";
import { breakable } from "./names.js";
import { numberScale } from "./scales.js";

export class DetailView {
  constructor(store) {
    this.store = store;
    this.badges = html("span", { class: "tmx-badges" });
    this.body = html("div", { class: "tmx-detail-body", tabindex: 0 });
    this.element = panel("detail", "Trial", this.badges, this.body);
    this.title = this.element.querySelector(".tmx-panel-title");
  }

  draw() {
    const { store } = this;
    const trial = store.detailed;
    this.title.textContent = trial ? `Trial ${trial.number}` : "Trial";
    refill(
      this.badges,
      trial && badgeOf(trial),
      trial?.stop && html("span", { class: "tmx-hint" }, trial.stop),
      trial?.rank !== undefined && html("span", { class: "tmx-hint" }, standingOf(trial, store)),
    );
    // Redrawing the same trial would undo the reader's scrolling and their selected text.
    const version = `${trial?.epochs} ${trial?.failedAgain} ${[...this.store.digits.values()]}`;
    if (this.body.firstChild && trial === this.trial && version === this.version) return;
    [this.trial, this.version] = [trial, version];
    refill(
      this.body,
      trial
        ? describeTrial(trial, this.store)
        : html("div", { class: "tmx-note" }, "No trial to show."),
    );
  }
}

function badgeOf({ failedAgain, status }) {
  const [kind, text] = failedAgain ? ["failed", "failed when run again"] : [status, status];
  return html("span", { class: `tmx-badge tmx-${kind}` }, text);
}

function standingOf(trial, { contenders, scored, head, about }) {
  const { breaks, finalist } = trial;
  if (breaks.length) return `cannot win: it breaks ${breaks.join(" and ")}`;
  if (!head.direction) return "not ranked";
  if (finalist?.holds && finalist.place === 0)
    return about.confirmation.confirms ? "confirmed winner" : "winner";
  const [rank, count] = [contenders.indexOf(trial) + 1, contenders.length].map(formatCount);
  return `rank ${rank} of ${count}${contenders.length < scored ? " that can win" : ""}`;
}

function describeTrial(trial, store) {
  const withSpread = (name, value) =>
    store.format(name, value) +
    (Number.isFinite(trial.spread.get(name)) ? ` ± ${formatSpread(trial.spread.get(name))}` : "");
  const times = [
    ["epochs", trial.epochs ? String(trial.epochs) : ""],
    ["duration", formatSeconds(trial.duration)],
    ["compile", formatSeconds(trial.compile)],
    ["training", formatSeconds(trial.train)],
  ];
  const metrics = pairList("Metrics", [
    ...[...trial.metrics].map(([name, value]) => [name, withSpread(name, value)]),
    ...(trial.weights ? [["weight_count", formatCount(trial.weights)]] : []),
  ]);
  const remarks = [
    ...trial.notices,
    ...(trial.ordinary ? [`Not on the fast path: ${trial.ordinary}`] : []),
  ];
  const { error, traceback } = trial.failedAgain ? trial.finalist : trial;
  return [
    error && html("div", { class: "tmx-error" }, withCode(error)),
    traceback && html("pre", { class: "tmx-traceback" }, traceback),
    trial.folds.length > 0 && foldList(trial, store),
    html(
      "div",
      { class: "tmx-lists" },
      pairList(
        "Parameters",
        [...trial.params].map(([name, cell]) => [name, cell.label]),
      ),
      !trial.spread.size && metrics,
      pairList(
        "Time",
        times.filter(([, text]) => text),
      ),
    ),
    trial.spread.size > 0 && html("div", { class: "tmx-long-pairs" }, metrics),
    remarks.length > 0 && [
      html("div", { class: "tmx-label" }, "Notices"),
      remarks.map((remark) => html("div", { class: "tmx-remark" }, withCode(remark))),
    ],
  ];
}

// Each evaluation's score, as a dot beside the trial's mean.
function foldList(trial, store) {
  const { metric } = store.head;
  const folds = trial.folds.map(([fold, repeat, status, epochs, metrics]) => {
    return { fold, repeat, status, epochs, score: Number(new Map(metrics).get(metric)) };
  });
  const parts = ["fold", "repeat"].filter((part) => folds.some((each) => each[part] > 0));
  const scale = numberScale(
    folds.map(({ score }) => score),
    { linear: true, pad: 0.06 },
  );
  const mark = (kind, value) =>
    Number.isFinite(value) &&
    html("span", { class: `tmx-${kind}`, style: `left: ${100 * scale.place(value)}%` });
  const lines = folds.map((each) => [
    html(
      "span",
      { class: "tmx-hint" },
      parts.map((part) => `${part} ${each[part]}`).join(", ") || "first",
    ),
    html("span", { class: "tmx-strip" }, mark("datum", trial.score), mark("dot", each.score)),
    html(
      "span",
      { class: `tmx-figure tmx-${each.status}`, title: `${each.epochs} epochs` },
      each.status === "completed" ? store.format(metric, each.score) : each.status,
    ),
  ]);
  return [
    html("div", { class: "tmx-label" }, parts.length === 1 ? `${parts[0]}s` : "Evaluations"),
    html("div", { class: "tmx-folds" }, lines),
  ];
}

function pairList(title, pairs) {
  // An object's settings break before a value, since half of a number reads as another.
  const pieces = (text) => text.split(/(?<=[(=])/).map((piece) => [piece, html("wbr")]);
  const entries = pairs.map(([name, text]) =>
    html(
      "div",
      { class: "tmx-pair" },
      html("span", {}, breakable(name)),
      html("span", {}, pieces(text)),
    ),
  );
  return pairs.length > 0 && html("div", {}, html("div", { class: "tmx-label" }, title), entries);
}
