// Scales for scores, on which those that exploded do not flatten the rest.
import { formatNumber } from "./format.js";
import { numberScale } from "./scales.js";

const LEAST_ROOM = 0.15; // The scores that matter must get this share of an axis.
const BULK = 0.8; // This share of them, from the best on, always matters.
const [MAJORITY, GAP] = [0.6, 3]; // So does this share, before a gap of so many times its width,
const EXPLOSION = 100; // and any share, before a gap of so many times its size.
const [MAIN_PART, SIDELINE] = [0.88, 0.97];

// A `line` for the scores that matter, and an `aside` for the others if there are any. It has the
// best `value` of those, a `label`, and `holds(score)`. Which they are is judged by `samples`,
// where those are not all the values.
export function splitScores(candidates, maximizes, { samples, ...options } = {}) {
  const sign = maximizes ? -1 : 1;
  const values = [...candidates].filter(Number.isFinite);
  const full = numberScale(values, options);
  let line = full;
  let sorted = Float64Array.from(samples ?? values)
    .filter(Number.isFinite)
    .sort();
  if (maximizes) sorted.reverse();
  for (const countKept of [beforeCliff, beforeTail]) {
    const distance = (value) => Math.abs(line.place(value) - line.place(sorted[0]));
    const count = countKept(sorted, distance, values);
    if (count === sorted.length) continue;
    sorted = sorted.subarray(0, count);
    const kept = values.filter((value) => sign * value <= sign * sorted.at(-1));
    line = numberScale(kept, options);
  }
  const edge = line.valueAt(maximizes ? 0 : 1);
  const holds = (value) => sign * value > sign * edge;
  const beyond = line === full ? [] : values.filter(holds);
  if (!beyond.length) return { line: full };
  const value = beyond.reduce((a, b) => (sign * a < sign * b ? a : b));
  const digits = [4, 5, 6].find((each) => holds(Number(formatNumber(value, each)))) ?? 7;
  const label = `${maximizes ? "≤" : "≥"} ${formatNumber(value, digits)}`;
  return { line, aside: { value, label, holds } };
}

// One number line, with a sideline at its bad end for the scores that are set aside.
export function scoreScale(candidates, maximizes, options) {
  const { line, aside } = splitScores(candidates, maximizes, options);
  if (!aside) return line;
  const toBad = (place) => (maximizes ? 1 - place : place);
  return {
    place: (value) => toBad(aside.holds(value) ? SIDELINE : MAIN_PART * toBad(line.place(value))),
    ticks(count) {
      const ticks = line.ticks(count).filter(({ value }) => toBad(line.place(value)) < 0.95);
      return maximizes ? [aside, ...ticks] : [...ticks, aside];
    },
  };
}

// How many of the scores, best first, come before the first gap that squeezes them.
function beforeCliff(sorted, distance, values) {
  const [best] = sorted;
  for (let count = 2; count < sorted.length; count++) {
    const [last, next] = [sorted[count - 1], sorted[count]];
    if (distance(last) >= LEAST_ROOM) break;
    if (last === best) continue;
    const gap = Math.abs(next - last);
    const isMajority = count >= Math.max(3, MAJORITY * sorted.length);
    if (isMajority && gap > GAP * Math.abs(last - best)) return count;
    // Between the two ends of a healthy curve, its other points fill the gap.
    const isInGap = (value) => (value - last) * (next - value) > 0;
    const size = Math.max(Math.abs(best), Math.abs(last));
    if (gap > EXPLOSION * size && !values.some(isInGap)) return count;
  }
  return sorted.length;
}

// The same where no gap shows, and the worst trail off.
function beforeTail(sorted, distance) {
  const bulk = sorted[Math.floor(BULK * (sorted.length - 1))];
  if (sorted.length < 4 || bulk === sorted[0] || distance(bulk) >= LEAST_ROOM) return sorted.length;
  return 1 + sorted.findLastIndex((value) => distance(value) <= 3 * distance(bulk));
}
