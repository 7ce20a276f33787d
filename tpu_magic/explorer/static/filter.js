// The filter as conditions on trials. Each has a `test` of a trial, and the same as a `rule` for
// selection.py. It can `explain(trials)` why it keeps none of them, or has `parts` that can.
import { boxesOfAll, conditionOn, shownNumber } from "./columns.js";
import { UNSCORED, UNSET, parseFilter, unquoted } from "./filter-syntax.js";

const COMPARE = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};
const WORDY = ["fact:status", "fact:error"];
const MOST_SUGGESTIONS = 6;

export function filterConditions(text, columns, trials) {
  const score = columns.find(({ key }) => key === "score");
  const searched = columns.filter(({ kind, key }) => kind === "param" || WORDY.includes(key));
  const table = { score, searched, trials };
  const fits = (column, word) => isValueOf(column, word, table);
  return conditionsOf(parseFilter(text, columns, fits), table);
}

// In `units=32 or 64` the last word is a value, and in `units=32 or relu` a term of its own.
function isValueOf(column, word, { searched, trials }) {
  const cells = trials.map(column.cell);
  if (cells.some(equality(column, word).keeps)) return true;
  const hasNumbers = cells.some(({ number }) => number !== null);
  if (hasNumbers) return !Number.isNaN(numberIn(word));
  const holds = holding(word);
  return !searched.some((other) => other !== column && trials.map(other.cell).some(holds));
}

// What is not understood comes before what only matches nothing.
export function firstExplanation(conditions, trials) {
  const leavesOf = (condition) => condition.parts?.flatMap(leavesOf) ?? [condition];
  const terms = conditions.flatMap(leavesOf);
  const idle = terms.filter(({ explain, test }) => explain && trials.length && !trials.some(test));
  const culprits = [...terms.filter(({ isSlip }) => isSlip), ...idle];
  return culprits.map((term) => term.explain(trials)).find(Boolean) ?? "";
}

export const rulesOf = (conditions) => conditions.map(({ rule }) => rule);

function conditionsOf(alternatives, table) {
  const groups = alternatives.map((terms) =>
    terms.flatMap((term) =>
      term.group ? conditionsOf(term.group, table) : conditionOf(term, table),
    ),
  );
  if (groups.length < 2) return groups[0] ?? [];
  const test = (trial) => groups.some((group) => group.every((each) => each.test(trial)));
  const rule = { any: groups.map((group) => ({ all: rulesOf(group) })) };
  const each = groups.map(boxesOfAll);
  const boxes = each.every(Boolean) ? each.flat() : undefined;
  return [{ test, rule, boxes, parts: groups.flat() }];
}

const bare = (text) => text.toLowerCase().replace(/[\s"'`]/g, "");
const numberIn = (text) => (unquoted(text).trim() ? Number(unquoted(text)) : NaN);
const slip = (message) => ({
  isSlip: true,
  boxes: [],
  test: () => false,
  rule: { any: [] },
  explain: () => message,
});

function conditionOf({ fault, word, name, column, operator, values }, table) {
  const { score } = table;
  if (fault) return slip(fault);
  if (word?.toLowerCase() === UNSCORED) return equality(score, word);
  if (!operator) return wordCondition(word, table);
  if (!column && Number.isFinite(Number(name)))
    return slip("Put the name first in each comparison, as in lr>0.001 lr<0.1.");
  if (!column) return slip(`No column is called “${name}”. See Columns.`);
  if (!values[0]) return slip(`“${name}${operator}” needs a value after it.`);
  if (operator in COMPARE) return comparison(column, operator, values[0]);
  // A metric's own column has what a pruned trial reported, and is blank for one that failed.
  const ofScore = column.key === `metric:${score.name}` && bare(values[0]) === bare(UNSCORED);
  return membership(ofScore ? score : column, operator !== "!=", values);
}

function holding(word) {
  const text = unquoted(word).toLowerCase();
  return ({ label }) => label.toLowerCase().includes(text) || bare(label) === bare(text);
}

// A bare word is looked for in the parameters, the status and the error.
function wordCondition(word, { searched, trials }) {
  if (/^(not|in|is)$/i.test(word))
    return slip(`“${word}” is not understood. Use =, !=, <, >, “and” and “or”.`);
  const text = unquoted(word).toLowerCase();
  const parts = searched
    .map((column) => conditionOn(column, holding(word)))
    .filter(({ test }) => trials.some(test));
  const hint = /^(nan|null|without|(un|no)?scored?)$/.test(text) ? ` Try “${UNSCORED}”.` : "";
  return {
    test: (trial) => parts.some(({ test }) => test(trial)),
    boxes: parts.every(({ boxes }) => boxes) ? parts.flatMap(({ boxes }) => boxes) : undefined,
    rule: { word: text },
    explain: () => `No parameter, status or error has “${word}” in it.${hint}`,
  };
}

function comparison(column, operator, wanted) {
  const number = numberIn(wanted);
  if (Number.isNaN(number)) return slip(`“${operator}” needs a number, not “${wanted}”.`);
  const keeps = (cell) =>
    cell.number !== null &&
    COMPARE[operator](cell.number === number ? number : shownNumber(cell), number);
  const explain = (trials) =>
    trials.some((trial) => column.cell(trial).number !== null)
      ? ""
      : `“${column.heading}” holds no numbers. Use = or !=.`;
  const range = operator.startsWith("<") ? [null, number] : [number, null];
  const rule = { column: column.key, operator, number: String(number) };
  return { ...conditionOn(column, keeps, range), rule, explain };
}

function membership(column, isWanted, values) {
  const parts = values.map((value) => equality(column, value));
  const keeps = (cell) => parts.some((part) => part.keeps(cell)) === isWanted;
  const numbers = values.map(numberIn).filter(Number.isFinite);
  const condition = conditionOn(column, keeps, undefined, { [isWanted ? "only" : "but"]: numbers });
  const rules = rulesOf(parts);
  return { ...condition, ...(isWanted ? { rule: { any: rules }, parts } : { rule: { none: rules } }) };
}

function equality(column, wanted) {
  const number = numberIn(wanted);
  const isBlank = wanted.toLowerCase() === UNSET && !column.levels?.has(wanted);
  const text = isBlank ? "" : bare(wanted);
  const keeps = (cell) =>
    cell.number === null
      ? bare(cell.label) === text || bare(cell.source || cell.label) === text
      : cell.number === number || shownNumber(cell) === number;
  const explain = (trials) => {
    if (column.key === "score" && text === bare(UNSCORED)) return "Every trial has a score.";
    const labels = [...new Set(trials.map((trial) => column.cell(trial).label))].filter(Boolean);
    const known = labels.length <= MOST_SUGGESTIONS ? ` It has ${labels.join("; ")}.` : "";
    return `“${column.heading}” is never ${wanted}.${known}`;
  };
  const rule = { column: column.key, text, number: String(number) };
  return { ...conditionOn(column, keeps), rule, explain };
}
