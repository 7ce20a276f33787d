// What the user chose: brushes, a filter and ticks. They are kept as conditions on values,
// not as pixels or lists of trials, so they hold when axes move and new trials arrive.
import { conditionOn } from "./columns.js";
import { filterConditions, rulesOf } from "./filter.js";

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

  // One for each brush and each term of the filter. Each has a `test` of a trial, and a `rule`.
  conditions(columns, trials) {
    const brushed = columns.filter((column) => this.brushes.has(column.key));
    return [
      ...brushed.map((column) => {
        const brush = this.brushes.get(column.key);
        const keeps = (cell) => inBrush(brush, cell);
        const rule = { column: column.key, brush };
        return { ...conditionOn(column, keeps, brush.range ?? [1, -1]), rule };
      }),
      ...filterConditions(this.filter, columns, trials),
    ];
  }

  // What selection.py applies to the kernel's rows, or null if nothing is chosen.
  ruleOf(conditions) {
    const all = [...rulesOf(conditions), ...(this.ticks.size ? [{ ticks: [...this.ticks] }] : [])];
    return all.length ? { all } : null;
  }
}

// A brush is `{ range, ids }`: numbers from `range[0]` to `range[1]`, where null is an open end,
// and the categories whose ids are listed.
function inBrush({ range, ids }, cell) {
  if (cell.number === null) return ids.includes(cell.id);
  if (!range) return false;
  return cell.number >= (range[0] ?? -Infinity) && cell.number <= (range[1] ?? Infinity);
}
