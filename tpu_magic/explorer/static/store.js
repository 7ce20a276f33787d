// All that the views share: the trials read from feed.py's pages, and the one selection.
import { Choices } from "./choices.js";
import {
  BREAKS_COLUMN,
  FACT_COLUMNS,
  TRIAL_COLUMN,
  WEIGHTS_COLUMN,
  confirmedColumn,
  levelCell,
  metricColumn,
  paramColumn,
  scoreColumn,
  settleHeadings,
  spreadColumn,
} from "./columns.js";
import { formatNumber } from "./format.js";
import { finalOrder, markFinalists, rankTrials } from "./ranking.js";
import { RunningTrial, Trial } from "./trial.js";

export class Store {
  constructor() {
    this.head = { constraints: [], higher: [] };
    this.about = { space: [], advice: { findings: [] } };
    this.importance = { shares: [], note: "" };
    this.trials = new Map(); // The finished ones by number, in order of arrival.
    this.running = new Map();
    this.params = new Map();
    this.metrics = new Map();
    this.spreads = new Map();
    this.digits = new Map();
    this.confirmed = confirmedColumn((value) => this.format(this.head.metric, value));
    this.curveNames = new Set();
    this.choices = new Choices();
    this.opened = undefined; // The number of the trial that was clicked,
    this.hovered = undefined; // and of the one under the pointer.
    this.staleness = ""; // Why what is shown may be out of date.
    this.isOrphaned = false; // The kernel went away before the scan ended.
    this.listeners = new Set();
    this.#rank();
  }

  // A listener hears what changed: "trials", "selection", "progress" or "focus".
  subscribe(listener) {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  read(pages) {
    const before = this.#outline();
    for (const page of pages) {
      this.head = page.head;
      this.about = page.about ?? this.about;
      this.importance = page.importance;
      for (const row of page.rows) this.#addRow(row);
      this.running = new Map(page.running.map((news) => [news.number, this.#advance(news)]));
    }
    this.digits = new Map(this.head.digits);
    const changed =
      pages.some((page) => page.rows.length || page.about) || before !== this.#outline();
    if (changed) this.#rank();
    this.#announce(changed ? "trials" : "progress");
  }

  doubt(staleness, isOrphaned) {
    if (staleness === this.staleness) return;
    Object.assign(this, { staleness, isOrphaned });
    if (isOrphaned) this.running = new Map();
    this.#announce("progress");
  }

  choose(change) {
    change(this.choices);
    this.#select();
    if (this.trials.has(this.opened) && !this.selected.includes(this.trials.get(this.opened)))
      this.opened = undefined;
    this.#announce("selection");
  }

  open(number) {
    this.opened = number;
    this.#announce("focus");
  }

  hover(number) {
    if (number === this.hovered) return;
    this.hovered = number;
    this.#announce("focus");
  }

  // Every view writes a metric with the same digits, and the filter compares what is written.
  format(metric, value) {
    return formatNumber(value, this.digits.get(metric));
  }

  get columns() {
    return [
      TRIAL_COLUMN,
      ...(this.about.confirmation ? [this.confirmed] : []),
      ...this.metrics.values(),
      ...this.spreads.values(),
      ...this.params.values(),
      ...(this.#countsWeights() ? [WEIGHTS_COLUMN] : []),
      ...FACT_COLUMNS,
      ...(this.head.constraints.length ? [BREAKS_COLUMN] : []),
    ];
  }

  get isLive() {
    return !this.head.finished && !this.isOrphaned;
  }

  // The trial in the detail panel: the one clicked, or else the best of the selection.
  get detailed() {
    const opened = this.#find(this.opened);
    const isShown = opened && (opened.status === "running" || this.matching.includes(opened));
    return isShown ? opened : (this.leader ?? this.running.values().next().value);
  }

  get highlighted() {
    return this.#find(this.hovered) ?? this.detailed;
  }

  // A metric or a parameter of that name keeps it.
  #countsWeights() {
    const { name } = WEIGHTS_COLUMN;
    return this.hasWeights && !this.metrics.has(name) && !this.params.has(name);
  }

  #find(number) {
    return this.running.get(number) ?? this.trials.get(number);
  }

  #outline() {
    const { metric, maximizes, finished } = this.head;
    return JSON.stringify([metric, maximizes, finished, this.importance]);
  }

  #addRow(row) {
    const params = new Map();
    for (const [name, ...level] of row.params) {
      if (!this.params.has(name)) this.params.set(name, paramColumn(name));
      const [{ levels }, [label]] = [this.params.get(name), level];
      if (!levels.has(label)) levels.set(label, levelCell(level));
      params.set(name, levels.get(label));
    }
    for (const [name] of row.metrics) {
      if (!this.metrics.has(name))
        this.metrics.set(name, metricColumn(name, this.format.bind(this, name)));
    }
    for (const [name] of row.spread ?? []) {
      if (!this.spreads.has(name)) this.spreads.set(name, spreadColumn(name));
    }
    for (const [name] of row.history) this.curveNames.add(name);
    this.hasWeights ||= "weights" in row;
    this.trials.set(row.number, new Trial(row, params));
  }

  #advance(news) {
    const cells = (news.params ?? []).map(([name, ...level]) => [name, levelCell(level)]);
    const trial = this.running.get(news.number) ?? new RunningTrial(news.number, new Map(cells));
    trial.advance(news);
    for (const name of trial.metrics.keys()) this.curveNames.add(name);
    return trial;
  }

  // `ranked`, `matching` and `selected` are in the order of the search's own scores.
  #rank() {
    settleHeadings(this.columns);
    Object.assign(this, rankTrials(this.trials.values()));
    this.finalists = markFinalists(this.trials, this.about.confirmation);
    const scored = this.head.direction ? this.ranked.slice(0, this.scored) : [];
    this.contenders = finalOrder(scored).filter(({ breaks }) => !breaks.length);
    [this.best] = this.contenders;
    this.score = scoreColumn(this.head.metric, this.format.bind(this, this.head.metric));
    // A parameter that some trials lack varies, even with one value.
    const varies = ({ name, levels }) =>
      levels.size > 1 || this.ranked.some((trial) => !trial.params.has(name));
    this.varying = [...this.params.values()].filter(varies);
    this.constants = [...this.params.values()].filter((column) => !this.varying.includes(column));
    this.#select();
  }

  // `matching` passes the brushes and the filter. Ticks narrow `selected` further.
  #select() {
    const { ticks } = this.choices;
    this.conditions = this.choices.conditions([...this.columns, this.score], this.ranked);
    this.matching = this.ranked.filter((trial) => this.conditions.every(({ test }) => test(trial)));
    this.selected = ticks.size
      ? this.matching.filter((trial) => ticks.has(trial.number))
      : this.matching;
    this.leader = finalOrder(this.selected)[0];
    this.rule = this.choices.ruleOf(this.conditions);
    this.hasSelection = this.rule !== null;
  }

  #announce(change) {
    for (const listener of this.listeners) listener(change);
  }
}
