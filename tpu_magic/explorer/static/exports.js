// What leaves the explorer: Python for the next cell, and CSV.
import { inBrush } from "./choices.js";
import { compareCells } from "./columns.js";

// A JSON string is also a Python string.
const pythonDict = (entries) =>
  `{\n${entries.map(([name, text]) => `    ${JSON.stringify(name)}: ${text},\n`).join("")}}`;

export function bestParamsSource(store) {
  return pythonDict([...store.best.params].map(([name, cell]) => [name, cell.source]));
}

// Brushes on parameters alone mark out a box, untried corners included. A condition on anything
// else, such as the score, has no box, and gives the values that the selected trials have.
export function regionSource(store) {
  const { brushes, filter } = store.choices;
  const isBox = !brushes.has(store.score.key) && !filter.trim() && !store.ticked.length;
  const entries = [...store.params.values()].map((column) => {
    const brush = brushes.get(column.key);
    const used = new Set(store.selected.map(column.cell));
    const keeps = (cell) => (isBox ? !brush || inBrush(brush, cell) : used.has(cell));
    return [column.name, [...column.levels.values()].filter(keeps).sort(compareCells)];
  });
  // Always lists: to Talos a tuple is a range.
  return pythonDict(
    entries
      .filter(([, cells]) => cells.length)
      .map(([name, cells]) => [name, `[${cells.map((cell) => cell.source).join(", ")}]`]),
  );
}

export function selectionCsv(store) {
  const { columns } = store;
  const lines = store.selected.map((trial) => columns.map((column) => csvField(column, trial)));
  return [columns.map((column) => csvText(column.heading)), ...lines]
    .map((line) => `${line.join(",")}\r\n`)
    .join("");
}

// Numbers are written in full. Only a parameter or a message can hold a user's text.
function csvField(column, trial) {
  const cell = column.cell(trial);
  if (cell.number !== null)
    return Number(cell.source) === cell.number ? cell.source : String(cell.number);
  return column.kind === "metric" ? cell.id.replace("Infinity", "inf") : csvText(cell.label);
}

// A spreadsheet runs a field that starts like a formula, even in quotes. An apostrophe stops it,
// also after a semicolon, tab or line break, where other regional settings start a new field.
function csvText(text) {
  const inert = text.replace(/(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])/g, "$1'");
  return /[",;\t\r\n]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
}
