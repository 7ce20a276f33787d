// The filter's text as conditions on trials, such as `relu lr<0.01 and layers=[64, 32]`.
// Each condition can `explain(trials)` why it keeps none of them.
import { conditionOn, shownNumber } from "./columns.js";

const OPERATOR = /^\s*(<=|>=|!=|==|<|>|=)\s*/;
const SEPARATOR = /^[\s,&]+/;
const COMPARE = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};
const MOST_SUGGESTIONS = 6;

export function filterConditions(text, columns) {
  const alternatives = [[]];
  for (const term of termsOf(text, columns)) {
    const word = term.operator ? "" : term.name.toLowerCase();
    if (/^(or|\|\|?)$/.test(word)) alternatives.push([]);
    else if (word !== "and") alternatives.at(-1).push(conditionOf(term));
  }
  const groups = alternatives.filter((group) => group.length);
  if (groups.length < 2) return groups[0] ?? [];
  const test = (trial) => groups.some((group) => group.every((each) => each.test(trial)));
  return [{ test, parts: groups.flat() }];
}

// What is not understood comes before what only matches nothing.
export function firstExplanation(conditions, trials) {
  const isIdle = ({ explain, test }) => explain && trials.length && !trials.some(test);
  const terms = conditions.flatMap((condition) => condition.parts ?? condition);
  const culprit = terms.find(({ isSlip }) => isSlip) ?? terms.find(isIdle);
  return culprit?.explain(trials) ?? "";
}

// Known names and values are matched whole, so they may hold spaces and signs without quotes.
function* termsOf(text, columns) {
  for (let rest = text; (rest = rest.replace(SEPARATOR, ""));) {
    const take = (length) => {
      const taken = rest.slice(0, length);
      rest = rest.slice(length);
      return taken;
    };
    const headings = columns.map(({ heading }) => heading);
    const name = take(
      knownLength(rest, headings, OPERATOR) || wordLength(rest) || rest.search(/\s|$/),
    );
    const [sign, operator] = OPERATOR.exec(rest) ?? [""];
    take(sign.length);
    if (!operator) {
      yield { name };
      continue;
    }
    const column =
      columns.find(({ heading }) => heading === unquoted(name)) ??
      columns.find(({ heading }) => heading.toLowerCase() === unquoted(name).toLowerCase());
    const labels = [...(column?.levels?.keys() ?? [])];
    const wanted = take(knownLength(rest, labels, /^([\s,&]|$)/) || wordLength(rest));
    yield { name, column, operator, wanted };
  }
}

// The length of the longest of `words` that starts the text, with `follower` after it.
function knownLength(text, words, follower) {
  const starts = (word) =>
    text.toLowerCase().startsWith(word.toLowerCase()) && follower.test(text.slice(word.length));
  return words.filter(starts).reduce((most, word) => Math.max(most, word.length), 0);
}

// A word ends at a space, a sign or a comma that is outside all quotes and brackets.
function wordLength(text) {
  let depth = 0;
  for (const { 0: piece, index } of text.matchAll(/"[^"]*"|'[^']*'|`[^`]*`|!=|[^]/g)) {
    if (depth <= 0 && /^([\s,&<>=]|!=)$/.test(piece)) return index;
    if (piece.length === 1) depth += "([{".includes(piece) - ")]}".includes(piece);
  }
  return text.length;
}

const unquoted = (text) => text.replace(/^(["'`])(.*)\1$/, "$2");
const bare = (text) => text.toLowerCase().replace(/[\s"'`]/g, "");
const slip = (message) => ({ isSlip: true, test: () => false, explain: () => message });

function conditionOf({ name, column, operator, wanted }) {
  if (!operator) return wordCondition(name);
  if (!column && Number.isFinite(Number(name)))
    return slip("Put the name first in each comparison, as in lr>0.001 lr<0.1.");
  if (!column) return slip(`No column is called “${name}”. See Columns.`);
  if (!wanted) return slip(`“${name}${operator}” needs a value after it.`);
  const number = unquoted(wanted).trim() ? Number(unquoted(wanted)) : NaN;
  return operator in COMPARE
    ? comparison(column, operator, number, wanted)
    : equality(column, operator !== "!=", number, wanted);
}

// A bare word is looked for in the parameters, the status and the error.
function wordCondition(word) {
  if (/^(not|in|is)$/i.test(word))
    return slip(`“${word}” is not understood. Use =, !=, <, >, “and” and “or”.`);
  const text = unquoted(word).toLowerCase();
  const has = (words) => words?.toLowerCase().includes(text);
  const holds = (cell) => has(cell.label) || bare(cell.label) === bare(text);
  return {
    test: (trial) =>
      has(trial.status) || has(trial.error) || [...trial.params.values()].some(holds),
    explain: () => `No parameter, status or error has “${word}” in it.`,
  };
}

function comparison(column, operator, number, wanted) {
  if (Number.isNaN(number)) return slip(`“${operator}” needs a number, not “${wanted}”.`);
  const keeps = (cell) =>
    cell.number !== null &&
    COMPARE[operator](cell.number === number ? number : shownNumber(cell), number);
  const explain = (trials) =>
    trials.some((trial) => column.cell(trial).number !== null)
      ? ""
      : `“${column.heading}” holds no numbers. Use = or !=.`;
  const range = operator.startsWith("<") ? [null, number] : [number, null];
  return { ...conditionOn(column, keeps, range), explain };
}

function equality(column, wantsEqual, number, wanted) {
  const text = bare(wanted);
  const isEqual = (cell) =>
    cell.number === null
      ? bare(cell.label) === text || (cell.source !== undefined && bare(cell.source) === text)
      : cell.number === number || shownNumber(cell) === number;
  const explain = (trials) => {
    const labels = [...new Set(trials.map((trial) => column.cell(trial).label))].filter(Boolean);
    const known = labels.length <= MOST_SUGGESTIONS ? ` It has ${labels.join("; ")}.` : "";
    return wantsEqual ? `“${column.heading}” is never ${wanted}.${known}` : "";
  };
  const range = wantsEqual ? [number, number] : undefined;
  return { ...conditionOn(column, (cell) => isEqual(cell) === wantsEqual, range), explain };
}
