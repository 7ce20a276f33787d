// A column is one thing that trials have: a parameter, a metric, a time. Every view reads
// trials through columns, and `cell(trial)` gives `{ id, label, number }` for all kinds.
import { formatNumber, formatSeconds, formatSpread } from "./format.js";

export const ABSENT = { id: "", label: "", number: null };
const NO_SCORE = { id: "no score", label: "no score", number: null };

function measured(value, format) {
  if (value === undefined) return ABSENT;
  if (!Number.isFinite(value))
    return { id: String(value), label: formatNumber(value), number: null };
  return new Measurement(value, format);
}

// Formats only on demand: a brush reads thousands of cells and shows ten.
class Measurement {
  constructor(number, format) {
    this.number = number;
    this.format = format;
  }
  get id() {
    return String(this.number);
  }
  get label() {
    return this.format(this.number);
  }
}

const worded = (text) => (text ? { id: text, label: text, number: null } : ABSENT);

// `heading` is the name in the table, the filter and the CSV, where no two may be the same.
const makeColumn = (kind, name, cell) => ({
  key: `${kind}:${name}`,
  kind,
  name,
  heading: name,
  cell,
});

// A parameter's cell is a `Level` of labels.py. Its `source` is the value as Python text.
export function levelCell([label, source, number, exact, runs = true]) {
  return { id: label, label, source, number, exact: exact ?? label, runs };
}

export function paramColumn(name) {
  const cell = (trial) => trial.params.get(name) ?? ABSENT;
  return { ...makeColumn("param", name, cell), levels: new Map() };
}

export function metricColumn(name, format) {
  return makeColumn("metric", name, (trial) => measured(trial.metrics.get(name), format));
}

export function spreadColumn(name) {
  const cell = (trial) => measured(trial.spread.get(name), formatSpread);
  return makeColumn("spread", `${name}_std`, cell);
}

export function confirmedColumn(format) {
  const cell = ({ finalist }) =>
    finalist && !finalist.holds ? worded("failed") : measured(finalist?.mean, format);
  return makeColumn("fact", "confirmed", cell);
}

// As in `result.data`, a parameter called `loss` gives way to the metric: it is `param__loss`.
export function settleHeadings(columns) {
  for (const column of columns.filter(({ kind }) => kind === "param")) {
    const clashes = (other) => other !== column && other.heading === column.heading;
    while (columns.some(clashes)) column.heading = `param__${column.heading}`;
  }
}

// The scan's metric, but only for trials that completed.
export function scoreColumn(name, format) {
  const cell = (trial) => (Number.isNaN(trial.score) ? NO_SCORE : measured(trial.score, format));
  return { ...makeColumn("score", name ?? "score", cell), key: "score" };
}

const factColumn = (name, cell) => makeColumn("fact", name, cell);

export const TRIAL_COLUMN = factColumn("trial", (trial) => measured(trial.number, String));
export const STATUS_COLUMN = factColumn("status", (trial) => worded(trial.status));
export const WEIGHTS_COLUMN = factColumn("weight_count", (trial) => measured(trial.weights, String));
export const BREAKS_COLUMN = factColumn("breaks", (trial) => worded(trial.breaks.join(", ")));
export const ERROR_COLUMN = factColumn("error", (trial) => worded(trial.error));
export const FACT_COLUMNS = [
  factColumn("round_epochs", (trial) => measured(trial.epochs, String)),
  factColumn("duration", (trial) => measured(trial.duration, formatSeconds)),
  factColumn("compile_time", (trial) => measured(trial.compile, formatSeconds)),
  factColumn("train_time", (trial) => measured(trial.train, formatSeconds)),
  STATUS_COLUMN,
  ERROR_COLUMN,
];

// The number that a reader takes from a cell: 0.3 for 0.30000000000000004.
export function shownNumber({ label, number }) {
  const shown = label.includes(" min ") ? Math.round(number) : Number(label.replace(/ s$/, ""));
  return Number.isNaN(shown) ? number : shown;
}

// A condition on one column. `range` holds the numbers that it keeps, with null for an open end.
// `named` has the `only` numbers that it keeps, or says that it keeps all `but` some.
// One on parameters alone has `boxes`: alternatives, each a list of conditions on one parameter.
export function conditionOn(column, keeps, range, named = {}) {
  const boxes = column.kind === "param" ? [[{ column, keeps, range, ...named }]] : undefined;
  return { keeps, boxes, test: (trial) => keeps(column.cell(trial)) };
}

// The boxes in which all the conditions hold, if each of them has boxes.
export function boxesOfAll(conditions) {
  if (conditions.some(({ boxes }) => !boxes)) return undefined;
  return combinations(conditions.map(({ boxes }) => boxes)).map((parts) => parts.flat());
}

// Every way to take one item from each list.
export function combinations(lists) {
  const extend = (ways, list) => ways.flatMap((way) => list.map((item) => [...way, item]));
  return lists.reduce(extend, [[]]);
}

const collator = new Intl.Collator("en", { numeric: true });

// Numbers in order, then words in order.
export function compareCells(a, b) {
  if (a.number !== null && b.number !== null) return a.number - b.number;
  if (a.number !== null || b.number !== null) return a.number === null ? 1 : -1;
  return collator.compare(a.label, b.label);
}
