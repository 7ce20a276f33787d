// From values to places between 0 and 1, and back.
import { formatNumber } from "./format.js";

const LOG_RATIO = 10; // Values closer together than this gain little from a logarithm.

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
