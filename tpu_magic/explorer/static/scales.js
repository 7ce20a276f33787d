// From values to places between 0 and 1, and back.
import { formatNumber } from "./format.js";

const LOG_RATIO = 10; // Values closer together than this gain little from a logarithm.
const BULK = 0.8; // This share of the scores, from the best on,
const LEAST_ROOM = 0.15; // must get this share of an axis, or the worst ones are set aside.
const [MAIN_PART, SIDELINE] = [0.88, 0.97];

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
      if (low === high) return [{ value: low, label: formatNumber(low, 6) }];
      const [from, to] = [valueAt(0), valueAt(1)].map((x) => Math.min(Math.max(x, -1e308), 1e308));
      const ticks = (log ? logTicks : roundTicks)(from, to, count);
      return ticks.map((value) => ({ value, label: formatNumber(value, 12) }));
    },
  };
}

// A number line on which a few exploded scores do not flatten the rest: they share a sideline at
// the bad end. Which they are is judged by `samples`, where those are not all the values.
export function scoreScale(candidates, maximizes, { samples, ...options } = {}) {
  const values = [...candidates].filter(Number.isFinite);
  const full = numberScale(values, options);
  const sorted = Float64Array.from(samples ?? values)
    .filter(Number.isFinite)
    .sort();
  if (maximizes) sorted.reverse();
  const distance = (value) => Math.abs(full.place(value) - full.place(sorted[0]));
  const bulk = sorted[Math.floor(BULK * (sorted.length - 1))];
  if (sorted.length < 4 || bulk === sorted[0] || distance(bulk) >= LEAST_ROOM) return full;

  const sign = maximizes ? -1 : 1;
  const limit = sorted.findLast((value) => distance(value) <= 3 * distance(bulk));
  const main = numberScale(
    values.filter((value) => sign * value <= sign * limit),
    options,
  );
  const toBad = (place) => (maximizes ? 1 - place : place);
  const edge = main.valueAt(toBad(1));
  const isBeyond = (value) => sign * value > sign * edge;
  const beyond = values.filter(isBeyond);
  if (!beyond.length) return full;
  const nearest = beyond.reduce((a, b) => (sign * a < sign * b ? a : b));
  const sideline = { value: nearest, label: `${maximizes ? "≤" : "≥"} ${formatNumber(nearest)}` };
  return {
    log: main.log,
    place: (value) => toBad(isBeyond(value) ? SIDELINE : MAIN_PART * toBad(main.place(value))),
    valueAt: (place) =>
      toBad(place) > SIDELINE
        ? sign * Number.MAX_VALUE
        : main.valueAt(toBad(Math.min(1, toBad(place) / MAIN_PART))),
    ticks(count) {
      const ticks = main.ticks(count).filter(({ value }) => toBad(main.place(value)) < 0.95);
      return maximizes ? [sideline, ...ticks] : [...ticks, sideline];
    },
  };
}

// Rising values at even steps, and straight lines between them.
export function stepScale(values) {
  const places = values.map((_, index) => (index + 0.5) / values.length);
  const along = (from, to) => (x) => {
    const next = from.findIndex((each) => each >= x);
    if (next <= 0) return to.at(next);
    const share = (x - from[next - 1]) / (from[next] - from[next - 1]);
    return to[next - 1] * (1 - share) + to[next] * share;
  };
  return { log: false, place: along(values, places), valueAt: along(places, values) };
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

// Leaves out ticks whose labels would overlap. `room(tick)` is a label's size, in places.
export function thinned(ticks, room) {
  let free = -Infinity;
  return ticks.filter((tick) => {
    if (tick.place - room(tick) / 2 < free) return false;
    free = tick.place + room(tick) / 2;
    return true;
  });
}
