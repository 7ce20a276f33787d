// An axis for any mixture of cells, and the brushes on it.
import { ABSENT, compareCells } from "./columns.js";
import { UNSET } from "./filter-syntax.js";
import { numberScale, stepScale } from "./scales.js";
import { splitScores } from "./score-scale.js";

const MOST_STEPS = 12; // A parameter with more values than this is drawn as continuous.
const CLOSEST_STEPS = 0.075; // In places. Labels any closer would overlap.
const STRETCHES = 6;
const PAD = 0.06;

const valuesIn = (cells) => cells.map((cell) => cell.number);

// Each category has a band at the start, and numbers share a line over the rest. The last band may
// be an `outpost` for numbers that the line cannot hold: a zero among numbers that span decades, or
// exploded scores. The axis of the score, which is given `maximizes`, has the best at its end.
export class Axis {
  constructor(cells, maximizes) {
    const isScore = maximizes !== undefined;
    const words = new Map(
      cells.filter((cell) => cell.number === null).map((cell) => [cell.id, cell]),
    );
    let numbers = cells.filter((cell) => cell.number !== null);
    this.bands = [...words.values()].sort(compareCells);
    const scores = isScore && splitScores(valuesIn(numbers), maximizes, { pad: PAD });
    this.outpost = isScore ? asideOutpost(scores.aside, maximizes) : zeroOutpost(numbers);
    if (this.outpost) {
      this.bands.push(this.outpost.cell);
      numbers = numbers.filter((cell) => !this.outpost.holds(cell.number));
    }
    this.reversed = isScore && !maximizes;
    this.levels = numbers.length <= (isScore ? 0 : MOST_STEPS) ? numbers.sort(compareCells) : null;
    this.labelCount = this.bands.length + (this.levels?.length ?? STRETCHES);
    this.bandWidth = numbers.length ? Math.min(0.13, 1 / this.labelCount) : 1 / this.labelCount;
    this.lineStart = this.bands.length * this.bandWidth;
    this.bandOf = new Map(this.bands.map((cell, index) => [cell.id, index]));
    if (!numbers.length) this.line = null;
    else this.line = isScore ? scores.line : this.#lineFor(valuesIn(numbers));
    // A round tick stands for its float32 too, and for 0.1 * 3.
    this.slack = isScore ? 1e-7 : this.stepped ? 0 : 1e-13;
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
      label: cell === ABSENT ? UNSET : cell.label,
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

  // Where the stretch of one tick ends, and that of the next begins. A band has only itself.
  border(tick, next) {
    const band = this.bands.indexOf(tick.cell);
    return band < 0 ? (tick.place + next.place) / 2 : (band + 1) * this.bandWidth;
  }

  // The brush that covers two places. Unless `closed`, it is open at an end of the line, to take
  // in later trials. An end that lies on one of `ticks` has that tick's own number.
  brush(from, to, ticks, closed = false) {
    const isCovered = (cell) => this.place(cell) >= from && this.place(cell) <= to;
    const covered = this.bands.filter(isCovered);
    const ids = covered.filter((cell) => cell.number === null).map((cell) => cell.id);
    const hasOutpost = covered.includes(this.outpost?.cell);
    if (closed && this.stepped) {
      const numbers = [...(hasOutpost ? [0] : []), ...valuesIn(this.levels.filter(isCovered))];
      return { ids, range: numbers.length ? [numbers[0], numbers.at(-1)] : null };
    }
    if (!this.line || to <= this.lineStart)
      return { ids, range: hasOutpost ? this.outpost.range : null };
    const edge = (place, side) => {
      const number = ticks.find((tick) => tick.place === place)?.cell.number;
      if (number === undefined)
        return this.line.valueAt(this.#oriented((place - this.lineStart) / (1 - this.lineStart)));
      return number + (this.reversed ? -side : side) * this.slack * Math.abs(number);
    };
    const open = hasOutpost || (!closed && from <= this.lineStart && !this.outpost);
    const range = [
      open ? null : edge(Math.max(from, this.lineStart), -1),
      to >= 1 && !closed ? null : edge(to, 1),
    ];
    return { ids, range: this.reversed ? range.reverse() : range };
  }

  // The stretches of the axis that a brush covers.
  spans({ ids, range }) {
    const half = this.bandWidth / 2;
    const [from, to] = (this.reversed ? range?.slice().reverse() : range) ?? [];
    const isOut = (number) => typeof number === "number" && this.outpost?.holds(number);
    const covers = (cell) =>
      cell === this.outpost?.cell ? from === null || isOut(from) : ids.includes(cell.id);
    const spans = this.bands
      .filter(covers)
      .map((cell) => [this.place(cell) - half, this.place(cell) + half]);
    if (range && this.line && !isOut(to)) {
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
    if (this.outpost?.holds(number)) return this.lineStart - this.bandWidth / 2;
    return this.lineStart + this.#oriented(this.line.place(number)) * (1 - this.lineStart);
  }

  #oriented(place) {
    return this.reversed ? 1 - place : place;
  }
}

function zeroOutpost(cells) {
  const cell = cells.find(({ number }) => number === 0);
  if (!cell || !numberScale(valuesIn(cells).filter(Boolean)).log) return undefined;
  return { cell, range: [0, 0], holds: (number) => number <= 0 };
}

function asideOutpost(aside, maximizes) {
  if (!aside) return undefined;
  const { value, label, holds } = aside;
  const range = maximizes ? [null, value] : [value, null];
  return { cell: { id: label, label, number: value }, range, holds };
}

// The axis of a parameter. Trials that lack it, as those of another branch do, get a band.
export function paramAxis(column, trials) {
  const isLacking = trials.some((trial) => !trial.params.has(column.name));
  return new Axis([...column.levels.values(), ...(isLacking ? [ABSENT] : [])]);
}
