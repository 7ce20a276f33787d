// From values to places between 0 and 1, and back.
import { compareCells } from "./columns.js";
import { formatNumber } from "./format.js";

const LOG_RATIO = 10; // Values closer together than this gain little from a logarithm.
const MOST_STEPS = 12; // A parameter with more values than this is drawn as continuous.

// Values drawn evenly from 0 to 1 span decades too, but only crowded ones gain from a logarithm.
function wantsLog(values, low, high) {
  if (!(low > 0 && high / low >= LOG_RATIO)) return false;
  const crowded = values.filter((value) => value < low + (high - low) / 4);
  return 2 * crowded.length >= values.length;
}

// A number line over the finite ones of `candidates`.
export function numberScale(candidates, { linear = false, pad = 0 } = {}) {
  const values = [...candidates].filter(Number.isFinite);
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  if (low > high) [low, high] = [0, 1];
  const log = !linear && wantsLog(values, low, high);
  // Quartering keeps the span of even the largest floats finite.
  const [warp, unwarp] = log ? [Math.log10, (x) => 10 ** x] : [(x) => x / 4, (x) => x * 4];
  const margin = low === high ? Math.abs(warp(low)) / 10 || 0.5 : (warp(high) - warp(low)) * pad;
  const [start, span] = [warp(low) - margin, warp(high) - warp(low) + 2 * margin];
  const valueAt = (place) => unwarp(start + place * span);
  return {
    log,
    valueAt,
    place: (value) => (warp(value) - start) / span,
    ticks(count) {
      if (low === high) return [{ value: low, label: formatNumber(low) }];
      const [from, to] = [valueAt(0), valueAt(1)].map((x) => Math.min(Math.max(x, -1e308), 1e308));
      const ticks = (log ? logTicks : roundTicks)(from, to, count);
      return ticks.map((value) => ({ value, label: formatNumber(value, 6) }));
    },
  };
}

function roundTicks(low, high, count) {
  const rough = high / count - low / count;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * ([1, 2, 5].find((factor) => factor * decade * 1.3 >= rough) ?? 10);
  const first = Math.ceil(low / step - 1e-9);
  const ticks = Array.from({ length: 2 * count }, (_, i) =>
    Number(((first + i) * step).toPrecision(12)),
  );
  return ticks.filter((tick) => tick <= high + step * 1e-9);
}

function logTicks(low, high, count) {
  const [first, last] = [
    Math.floor(Math.log10(Math.max(low, 1e-308))),
    Math.ceil(Math.log10(high)),
  ];
  const decades = Math.log10(high) - Math.log10(low);
  const factors = decades * 3 <= count + 1 ? [1, 2, 5] : decades * 2 <= count + 1 ? [1, 3] : [1];
  const ticks = [];
  for (let power = first; power <= last; power += Math.ceil(Math.min(decades, 616) / (count + 1))) {
    ticks.push(...factors.map((factor) => Number(`${factor}e${power}`)));
  }
  return ticks.filter((tick) => tick >= low * 0.999 && tick <= high * 1.001);
}

// An axis for any mixture of cells. Each category has a band at the start, as has a zero among
// numbers that span decades, and the other numbers share a line over the rest.
export class Axis {
  constructor(cells, { reversed = false, continuous = false } = {}) {
    const words = new Map(
      cells.filter((cell) => cell.number === null).map((cell) => [cell.id, cell]),
    );
    let numbers = cells.filter((cell) => cell.number !== null);
    this.bands = [...words.values()].sort(compareCells);
    const nonZero = numbers.filter((cell) => cell.number !== 0);
    if (!continuous && nonZero.length < numbers.length && scaleOf(nonZero).log) {
      this.zero = numbers.find((cell) => cell.number === 0);
      this.bands.push(this.zero);
      numbers = nonZero;
    }
    this.line = numbers.length ? scaleOf(numbers) : null;
    this.reversed = reversed;
    this.bandWidth = this.line ? Math.min(0.13, 0.5 / this.bands.length) : 1 / this.bands.length;
    this.lineStart = this.bands.length * this.bandWidth;
    this.bandOf = new Map(this.bands.map((cell, index) => [cell.id, index]));
    this.levels = numbers.length <= (continuous ? 0 : MOST_STEPS) ? numbers : null;
  }

  place(cell) {
    if (cell.number === null) return (this.bandOf.get(cell.id) + 0.5) * this.bandWidth;
    return this.#placeNumber(cell.number);
  }

  // Whether trials meet at a few steps, and do not spread along a line.
  get stepped() {
    return this.levels !== null;
  }

  // A few values label themselves; many get round ticks.
  ticks(count) {
    const numbers =
      this.levels ?? this.line.ticks(count).map(({ value, label }) => ({ label, number: value }));
    const ticks = [...this.bands, ...numbers].map((cell) => ({
      label: cell.label,
      place: this.place(cell),
    }));
    return ticks.sort((a, b) => a.place - b.place);
  }

  // The brush that covers two places. At an end of the line it is open, to take in later trials.
  brush(from, to) {
    const covered = this.bands.filter((cell) => this.place(cell) >= from && this.place(cell) <= to);
    const ids = covered.filter((cell) => cell.number === null).map((cell) => cell.id);
    const hasZero = covered.includes(this.zero);
    if (!this.line || to <= this.lineStart) return { ids, range: hasZero ? [0, 0] : null };
    const edge = (place) =>
      this.line.valueAt(this.#oriented((place - this.lineStart) / (1 - this.lineStart)));
    const open = from <= this.lineStart && (!this.zero || hasZero);
    const range = [open ? null : edge(Math.max(from, this.lineStart)), to >= 1 ? null : edge(to)];
    return { ids, range: this.reversed ? range.reverse() : range };
  }

  // The stretches of the axis that a brush covers.
  spans({ ids, range }) {
    const half = this.bandWidth / 2;
    const covers = (cell) =>
      cell === this.zero ? range && !(range[0] > 0) : ids.includes(cell.id);
    const spans = this.bands
      .filter(covers)
      .map((cell) => [this.place(cell) - half, this.place(cell) + half]);
    if (range && this.line && !(this.zero && range[1] === 0)) {
      const [from, to] = this.reversed ? [range[1], range[0]] : range;
      const clamp = (place) => Math.min(1, Math.max(this.lineStart, place || 0));
      spans.push([
        from === null ? this.lineStart : clamp(this.#placeNumber(from)),
        to === null ? 1 : clamp(this.#placeNumber(to)),
      ]);
    }
    return spans;
  }

  #placeNumber(number) {
    if (this.zero && number === 0) return this.lineStart - this.bandWidth / 2;
    return this.lineStart + this.#oriented(this.line.place(number)) * (1 - this.lineStart);
  }

  #oriented(place) {
    return this.reversed ? 1 - place : place;
  }
}

const scaleOf = (cells) =>
  numberScale(
    cells.map((cell) => cell.number),
    { pad: 0.06 },
  );

// The axis of a parameter. Trials that lack it, as in a run whose grid changed, get a band.
export function paramAxis(column, trials) {
  const lacking = trials.find((trial) => !trial.params.has(column.name));
  return new Axis([...column.levels.values(), ...(lacking ? [column.cell(lacking)] : [])]);
}

// Leaves out ticks whose labels would overlap. `room(tick)` is a label's size, in places.
export function thinned(ticks, room) {
  let free = -Infinity;
  return ticks.filter((tick) => {
    if (tick.place - room(tick) / 2 < free) return false;
    free = tick.place + room(tick) / 2;
    return true;
  });
}
