// The selection as `params` for the next scan.
import { ABSENT, boxesOfAll, combinations, compareCells, levelCell } from "./columns.js";
import { gapsOf, pythonDict } from "./exports.js";

const MOST_LISTED = 20; // A longer range with holes is written as the ranges between them.

// Conditions on parameters alone mark out boxes, untried values included. A condition on anything
// else, such as the score, has no box, and gives the values that the selected trials have.
export function regionSource(store) {
  const { choices, conditions } = store;
  const boxes = !choices.ticks.size && boxesOfAll(conditions);
  const selected = new Set(store.selected);
  const regions = branchesOf(store)
    .flatMap((branch) =>
      boxes ? boxes.flatMap((box) => regionsOf(branch, box)) : [valuesOf(branch, selected)],
    )
    .filter((region) => region?.every(([, part]) => part.text));
  const write = (region) => pythonDict(region.map(([name, { text }]) => [name, text]));
  const dicts = [...new Set(regions.map(write))];
  const list = `[\n${dicts.map((text) => `${text},`.replace(/^/gm, "    ")).join("\n")}\n]`;
  const cells = regions.flat().flatMap(([, part]) => part.cells ?? []);
  return { text: dicts.length === 1 ? dicts[0] : list, gaps: gapsOf(cells) };
}

const identityOf = (cell) => (cell.runs ? cell.source : cell.label);

// Each branch has its `dimensions` by name and its `trials`. A dimension is a range of numbers,
// or has `cells`: those of the search space and those that trials brought along.
function branchesOf(store) {
  const listing = (cells) => ({ cells: new Map(cells.map((cell) => [identityOf(cell), cell])) });
  const read = ([name, each]) => [name, each.levels ? listing(each.levels.map(levelCell)) : each];
  const branches = store.about.space.map((pairs) => ({
    dimensions: new Map(pairs.map(read)),
    trials: [],
  }));
  for (const trial of store.ranked) {
    const params = [...trial.params];
    const alike = branches.filter(
      ({ dimensions }) =>
        dimensions.size === params.length && params.every(([name]) => dimensions.has(name)),
    );
    if (!alike.length) {
      alike.push({ dimensions: new Map(params.map(([name]) => [name, listing([])])), trials: [] });
      branches.push(alike[0]);
    }
    const fit = ({ dimensions }) =>
      params.filter(([name, cell]) => holdsCell(dimensions.get(name), cell)).length;
    const home = alike.reduce((best, branch) => (fit(branch) > fit(best) ? branch : best));
    home.trials.push(trial);
    for (const [name, cell] of params) home.dimensions.get(name).cells?.set(identityOf(cell), cell);
  }
  return branches;
}

const holdsCell = ({ cells, low, high }, cell) =>
  cells ? cells.has(identityOf(cell)) : cell.number >= low && cell.number <= high;

function regionsOf({ dimensions }, conditions) {
  if (conditions.some(({ column, keeps }) => !dimensions.has(column.name) && !keeps(ABSENT)))
    return [];
  const choices = [...dimensions].map(([name, dimension]) => {
    const own = conditions.filter(({ column }) => column.name === name);
    return partsOf(dimension, own).map((part) => [name, part]);
  });
  return combinations(choices);
}

// What the conditions leave of one dimension: a list, or ranges.
function partsOf(dimension, conditions) {
  const keeps = (cell) => conditions.every((condition) => condition.keeps(cell));
  if (dimension.cells) return [listOf([...dimension.cells.values()].filter(keeps))];
  const { step } = dimension;
  const low = Math.max(dimension.low, ...conditions.map(({ range }) => range?.[0] ?? -Infinity));
  const high = Math.min(dimension.high, ...conditions.map(({ range }) => range?.[1] ?? Infinity));
  const steps = (number) => tidy((number - dimension.low) / step);
  const isIn = (number) => low <= number && number <= high && (!step || steps(number) % 1 === 0);
  const listing = (numbers) => {
    const cells = [...new Set(numbers)].filter(isIn).map((each) => numberCell(dimension, each));
    return [listOf(cells.filter(keeps))];
  };
  const { only } = conditions.find((condition) => condition.only) ?? {};
  if (only) return listing(only);
  // In a continuous range, a single number makes no hole.
  const holes = step ? conditions.flatMap(({ but }) => but ?? []).filter(isIn) : [];
  if (holes.length && high - low <= MOST_LISTED * step) {
    const at = (_, index) => tidy(dimension.low + (Math.floor(steps(low)) + index) * step);
    return listing(Array.from({ length: MOST_LISTED + 2 }, at));
  }
  const ends = [low, ...holes.sort((a, b) => a - b), high];
  return ends.slice(1).map((end, index) => rangeOf(dimension, ends[index], end, keeps));
}

function numberCell({ whole }, number) {
  const source = String(number).replace(/^-?\d+$/, whole ? "$&" : "$&.0");
  return levelCell([String(number), source, number]);
}

function valuesOf({ dimensions, trials }, selected) {
  const chosen = trials.filter((trial) => selected.has(trial));
  if (!chosen.length) return undefined;
  return [...dimensions].map(([name, dimension]) => {
    const cells = [...new Set(chosen.map((trial) => trial.params.get(name)))].sort(compareCells);
    const isSpan =
      !dimension.cells && cells.length > 1 && cells.every((cell) => holdsCell(dimension, cell));
    return [
      name,
      isSpan ? rangeOf(dimension, cells[0].number, cells.at(-1).number) : listOf(cells),
    ];
  });
}

// Always a list: to Talos a tuple is a range.
function listOf(cells) {
  const sources = cells.sort(compareCells).map((cell) => cell.source);
  return { cells, text: cells.length ? `[${sources.join(", ")}]` : "" };
}

function rangeOf(dimension, from, to, keeps = () => true) {
  const { maker, log, step, whole } = dimension;
  const [low, high] = step ? onSteps(dimension, from, to, keeps) : roundedOut(dimension, from, to);
  if (!(low <= high)) return {};
  const write = (number) => numberCell(dimension, number).source;
  if (low === high) return { text: `[${write(low)}]` };
  const options = [log && "log=True", step && !(whole && step === 1) && `step=${write(step)}`];
  return { text: `${maker}(${[write(low), write(high), ...options].filter(Boolean).join(", ")})` };
}

const tidy = (number) => Number(number.toPrecision(12));

function onSteps({ low, step }, from, to, keeps) {
  const inwards = (count, direction) => {
    const number = tidy(low + count * step);
    return keeps({ number, label: String(number) }) ? number : tidy(number + direction * step);
  };
  return [
    inwards(Math.ceil(tidy((from - low) / step)), 1),
    inwards(Math.floor(tidy((to - low) / step)), -1),
  ];
}

// A brush ends at whatever number lay under the pointer. Three digits say as much.
function roundedOut({ low, high }, from, to) {
  if (!(from < to)) return [from, to];
  const rounded = (number, round) => {
    const unit = 10 ** (Math.floor(Math.log10(Math.min(Math.abs(number), to - from))) - 2);
    return number && tidy(round(tidy(number / unit)) * unit);
  };
  return [Math.max(low, rounded(from, Math.floor)), Math.min(high, rounded(to, Math.ceil))];
}
