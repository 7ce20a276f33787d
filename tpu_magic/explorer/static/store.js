// All that the views share: the trials read from feed.py's pages, and the one selection.
import { Choices } from "./choices.js";
import {
  FACT_COLUMNS,
  TRIAL_COLUMN,
  metricColumn,
  paramColumn,
  scoreColumn,
  settleHeadings,
} from "./columns.js";
import { Trial } from "./trial.js";

export class Store {
  constructor() {
    this.head = {};
    this.importance = { shares: [], note: "" };
    this.trials = new Map(); // The finished ones by number, in order of arrival.
    this.running = new Map();
    this.params = new Map();
    this.metrics = new Map();
    this.curveNames = new Set();
    this.choices = new Choices();
    this.opened = undefined; // The number of the trial that was clicked,
    this.hovered = undefined; // and of the one under the pointer.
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
      this.importance = page.importance;
      for (const row of page.rows) this.#addRow(row);
      this.running = new Map(page.running.map((news) => [news.number, this.#advance(news)]));
    }
    settleHeadings(this.columns);
    const changed = pages.some((page) => page.rows.length) || before !== this.#outline();
    if (changed) this.#rank();
    this.#announce(changed ? "trials" : "progress");
  }

  choose(change) {
    change(this.choices);
    this.#select();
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

  get columns() {
    return [TRIAL_COLUMN, ...this.metrics.values(), ...this.params.values(), ...FACT_COLUMNS];
  }

  get varying() {
    return [...this.params.values()].filter((column) => column.levels.size > 1);
  }

  get constants() {
    return [...this.params.values()].filter((column) => column.levels.size === 1);
  }

  get best() {
    return this.scored ? this.ranked[0] : undefined;
  }

  // The trial in the detail panel: the one clicked, or else the best of the selection.
  get detailed() {
    return this.#find(this.opened) ?? this.selected[0] ?? [...this.running.values()][0];
  }

  get highlighted() {
    return this.#find(this.hovered) ?? this.detailed;
  }

  #find(number) {
    return this.running.get(number) ?? this.trials.get(number);
  }

  #outline() {
    return JSON.stringify([
      this.head.metric,
      this.head.maximizes,
      this.head.finished,
      this.importance,
    ]);
  }

  #addRow(row) {
    const params = new Map();
    for (const [name, label, source, number] of row.params) {
      if (!this.params.has(name)) this.params.set(name, paramColumn(name));
      const { levels } = this.params.get(name);
      if (!levels.has(label)) levels.set(label, { id: label, label, source, number });
      params.set(name, levels.get(label));
    }
    for (const [name] of row.metrics) {
      if (!this.metrics.has(name)) this.metrics.set(name, metricColumn(name));
    }
    for (const [name] of row.history) this.curveNames.add(name);
    this.trials.set(row.number, new Trial(row, params));
  }

  #advance({ number, params = [], first, epochs }) {
    const cells = params.map(([name, label]) => [name, { label }]);
    const trial = this.running.get(number) ?? new Trial({ number }, new Map(cells));
    epochs.forEach((logs, index) => trial.recordEpoch(first + index, logs));
    for (const name of trial.curves.keys()) this.curveNames.add(name);
    return trial;
  }

  // As in board.py: only a completed trial with a finite value competes. The earlier wins a tie.
  #rank() {
    const { metric, maximizes } = this.head;
    const [scored, others] = [[], []];
    for (const trial of this.trials.values()) {
      const value = trial.metrics.get(metric);
      const competes = trial.status === "completed" && Number.isFinite(value);
      trial.score = competes ? value : NaN;
      trial.rank = undefined;
      (competes ? scored : others).push(trial);
    }
    scored.sort(
      (a, b) => (maximizes ? b.score - a.score : a.score - b.score) || a.number - b.number,
    );
    scored.forEach((trial, rank) => (trial.rank = rank));
    this.score = scoreColumn(metric);
    this.scored = scored.length;
    this.ranked = scored.concat(others);
    this.#select();
  }

  // `matching` passes the brushes and the filter. Ticks among those narrow `selected` further.
  #select() {
    const tests = this.choices.tests([...this.columns, this.score]);
    this.matching = this.ranked.filter((trial) => tests.every((test) => test(trial)));
    this.ticked = this.matching.filter((trial) => this.choices.ticks.has(trial.number));
    this.selected = this.ticked.length ? this.ticked : this.matching;
    this.hasSelection = this.choices.narrows || this.ticked.length > 0;
  }

  #announce(change) {
    for (const listener of this.listeners) listener(change);
  }
}
