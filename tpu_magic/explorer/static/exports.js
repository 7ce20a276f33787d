// What leaves the explorer: Python for the next cell, and CSV.
import { finalOrder } from "./ranking.js";

// A JSON string is also a Python string.
export const pythonDict = (entries) =>
  `{\n${entries.map(([name, text]) => `    ${JSON.stringify(name)}: ${text},\n`).join("")}}`;

// The values that their source only describes.
export const gapsOf = (cells) => cells.filter((cell) => !cell.runs).map((cell) => cell.source);

export function bestParamsSource({ best: { params } }) {
  const text = pythonDict([...params].map(([name, cell]) => [name, cell.source]));
  return { text, gaps: gapsOf([...params.values()]) };
}

export function selectionCsv(store) {
  const { columns } = store;
  const lines = finalOrder(store.selected).map((trial) =>
    columns.map((column) => csvField(column, trial)),
  );
  return [columns.map((column) => csvText(column.heading)), ...lines]
    .map((line) => `${line.join(",")}\r\n`)
    .join("");
}

// Numbers are written in full. Only a parameter or a message can hold a user's text.
function csvField(column, trial) {
  const cell = column.cell(trial);
  if (cell.number !== null)
    return Number(cell.source) === cell.number ? cell.source : String(cell.number);
  if (column.kind === "metric") return cell.id.replace("Infinity", "inf");
  return cell.label === "-inf" ? cell.label : csvText(cell.exact ?? cell.label);
}

// A spreadsheet runs a field that starts like a formula, even in quotes. An apostrophe stops it,
// also after a semicolon, tab or line break, where other regional settings start a new field.
function csvText(text) {
  const inert = text.replace(/(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])/g, "$1'");
  return /[",;\t\r\n]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
}
