// An axis for any mixture of cells, and the brushes on it.
import { ABSENT, compareCells } from "./columns.js";
import { numberScale, scoreScale, stepScale } from "./scales.js";

const MOST_STEPS = 12; // A parameter with more values than this is drawn as continuous.
const CLOSEST_STEPS = 0.075; // In places. Labels any closer would overlap.
const STRETCHES = 6;
const PAD = 0.06;

const valuesIn = (cells) => cells.map((cell) => cell.number);

// Each category has a band at the start, as has a zero among numbers that span decades, and the
// other numbers share a line over the rest. The axis of the score, which is given `maximizes`,
// has the best at its end.
export class Axis {
  constructor(cells, maximizes) {
    const isScore = maximizes !== undefined;
    const words = new Map(
      cells.filter((cell) => cell.number === null).map((cell) => [cell.id, cell]),
    );
    let numbers = cells.filter((cell) => cell.number !== null);
    this.bands = [...words.values()].sort(compareCells);
    const nonZero = numbers.filter((cell) => cell.number !== 0);
    if (!isScore && nonZero.length < numbers.length && numberScale(valuesIn(nonZero)).log) {
      this.zero = numbers.find((cell) => cell.number === 0);
      this.bands.push(this.zero);
      numbers = nonZero;
    }
    this.reversed = isScore && !maximizes;
    this.levels = numbers.length <= (isScore ? 0 : MOST_STEPS) ? numbers.sort(compareCells) : null;
    this.labelCount = this.bands.length + (this.levels?.length ?? STRETCHES);
    this.bandWidth = numbers.length ? Math.min(0.13, 1 / this.labelCount) : 1 / this.labelCount;
    this.lineStart = this.bands.length * this.bandWidth;
    this.bandOf = new Map(this.bands.map((cell, index) => [cell.id, index]));
    if (!numbers.length) this.line = null;
    else if (isScore) this.line = scoreScale(valuesIn(numbers), maximizes, { pad: PAD });
    else this.line = this.#lineFor(valuesIn(numbers));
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
      cell,
      label: cell === ABSENT ? "not set" : cell.label,
      place: this.place(cell),
    }));
    return ticks.sort((a, b) => a.place - b.place);
  }

  // The stretches `[from, to]` whose trials are summed up together. No band shares one.
  get stretches() {
    const cut = (start, width, length) =>
      Array.from({ length }, (_, index) => [start + index * width, start + (index + 1) * width]);
    return [
      ...cut(0, this.bandWidth, this.bands.length),
      ...cut(this.lineStart, (1 - this.lineStart) / STRETCHES, STRETCHES),
    ];
  }

  // The brush that covers two places. Unless `closed`, it is open at an end of the line, to take
  // in later trials.
  brush(from, to, closed = false) {
    const isCovered = (cell) => this.place(cell) >= from && this.place(cell) <= to;
    const covered = this.bands.filter(isCovered);
    const ids = covered.filter((cell) => cell.number === null).map((cell) => cell.id);
    const hasZero = covered.includes(this.zero);
    if (closed && this.stepped) {
      const numbers = [...(hasZero ? [0] : []), ...valuesIn(this.levels.filter(isCovered))];
      return { ids, range: numbers.length ? [numbers[0], numbers.at(-1)] : null };
    }
    if (!this.line || to <= this.lineStart) return { ids, range: hasZero ? [0, 0] : null };
    const edge = (place) =>
      this.line.valueAt(this.#oriented((place - this.lineStart) / (1 - this.lineStart)));
    const open = hasZero || (!closed && from <= this.lineStart && !this.zero);
    const range = [
      open ? null : edge(Math.max(from, this.lineStart)),
      to >= 1 && !closed ? null : edge(to),
    ];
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
      // An end that lies on a step is drawn around it.
      const end = (number, side) => {
        const isStep = this.levels?.some((cell) => cell.number === number);
        const place = this.#placeNumber(number) + (isStep ? (side * CLOSEST_STEPS) / 2.5 : 0);
        return Math.min(1, Math.max(this.lineStart, place || 0));
      };
      spans.push([from === null ? this.lineStart : end(from, -1), to === null ? 1 : end(to, 1)]);
    }
    return spans;
  }

  // Steps that would crowd each other's labels stand evenly apart.
  #lineFor(values) {
    const line = numberScale(values, { pad: PAD });
    const room = (value, index) =>
      (line.place(values[index + 1]) - line.place(value)) * (1 - this.lineStart);
    const isCrowded =
      this.stepped &&
      values
        .slice(0, -1)
        .map(room)
        .some((gap) => gap < CLOSEST_STEPS);
    return isCrowded ? stepScale(values) : line;
  }

  #placeNumber(number) {
    if (this.zero && number === 0) return this.lineStart - this.bandWidth / 2;
    return this.lineStart + this.#oriented(this.line.place(number)) * (1 - this.lineStart);
  }

  #oriented(place) {
    return this.reversed ? 1 - place : place;
  }
}

// The axis of a parameter. Trials that lack it, as those of another branch do, get a band.
export function paramAxis(column, trials) {
  const isLacking = trials.some((trial) => !trial.params.has(column.name));
  return new Axis([...column.levels.values(), ...(isLacking ? [ABSENT] : [])]);
}
