// What the user chose: brushes, a filter and ticks. They are kept as conditions on values,
// not as pixels or lists of trials, so they hold when axes move and new trials arrive.

const COMPARISON = /^(.+?)(<=|>=|!=|==|<|>|=)(.+)$/;
const COMPARE = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

export class Choices {
  constructor() {
    this.clear();
  }

  clear() {
    this.restore({ brushes: [], filter: "", ticks: [] });
  }

  restore({ brushes, filter, ticks }) {
    this.brushes = new Map(brushes); // By column key.
    this.filter = filter;
    this.ticks = new Set(ticks);
  }

  toJSON() {
    return { brushes: [...this.brushes], filter: this.filter, ticks: [...this.ticks] };
  }

  get narrows() {
    return this.brushes.size > 0 || this.filter.trim() !== "";
  }

  // One test of a trial for each brush and each term of the filter.
  tests(columns) {
    const brushed = columns.filter((column) => this.brushes.has(column.key));
    return [
      ...brushed.map((column) => {
        const brush = this.brushes.get(column.key);
        return (trial) => inBrush(brush, column.cell(trial));
      }),
      ...this.#terms(columns).map(termTest),
    ];
  }

  // What looks like a slip in the filter, to explain an empty selection.
  complaint(columns) {
    for (const { name, column, operator, wanted } of this.#terms(columns)) {
      if (name && !column) return `No column is called “${name}”. See Columns.`;
      if (operator in COMPARE && Number.isNaN(Number(wanted)))
        return `“${operator}” needs a number, not “${wanted}”.`;
    }
    return "";
  }

  #terms(columns) {
    const joined = this.filter.toLowerCase().replace(/\s*(<=|>=|!=|==|<|>|=)\s*/g, "$1");
    return (joined.match(/\S+/g) ?? []).map((text) => {
      const [, name, operator, wanted] = COMPARISON.exec(text) ?? [];
      const column = columns.find(({ heading }) => heading.toLowerCase() === name);
      return { text, name, column, operator, wanted };
    });
  }
}

// A brush is `{ range, ids }`: numbers from `range[0]` to `range[1]`, where null is an open end,
// and the categories whose ids are listed.
export function inBrush({ range, ids }, cell) {
  if (cell.number === null) return ids.includes(cell.id);
  if (!range) return false;
  return cell.number >= (range[0] ?? -Infinity) && cell.number <= (range[1] ?? Infinity);
}

// `lr<0.01` and `activation=relu` compare one column. A bare word is looked for in the
// parameters, the status and the error.
function termTest({ text, column, operator, wanted }) {
  if (!column) {
    const has = (words) => words?.toLowerCase().includes(text);
    return (trial) =>
      has(trial.status) ||
      has(trial.error) ||
      [...trial.params.values()].some((cell) => has(cell.label));
  }
  const number = Number(wanted);
  return (trial) => {
    const cell = column.cell(trial);
    if (operator in COMPARE) return cell.number !== null && COMPARE[operator](cell.number, number);
    const equal = cell.number === number || cell.label.toLowerCase().replaceAll(" ", "") === wanted;
    return equal !== (operator === "!=");
  };
}
