// Where the axes of the parallel coordinates stand. Each gets the room that its labels need, and
// the plot grows, to be scrolled, before any two labels would read alike.
import { NAME_FONT, distinctLabels, piecesOf, textWidth, wrapped } from "./names.js";

export const NAME_LINE = 13;
const LABEL_LINE = 14;
const [LONGEST_NAME, LONGEST_VALUE, MOST_LABELS] = [48, 18, 40];
const [NARROWEST_GAP, WIDEST_PIECE, SHORTEST_AXIS] = [56, 96, 190];

// Gives each of `{ column, axis }` a `layout`, and returns the size that they need in all.
export function layOutAxes(axes, available) {
  const names = distinctLabels(
    axes.map(({ column }) => column.name),
    LONGEST_NAME,
  );
  const needs = axes.map(({ axis }, index) => {
    const ticks = axis.ticks(5);
    const texts = distinctLabels(
      ticks.map(({ label }) => label),
      LONGEST_VALUE,
    );
    const pieces = piecesOf(names[index]).map((piece) => textWidth(piece, NAME_FONT));
    return {
      ticks: ticks.map((tick, place) => ({ ...tick, text: texts[place] })),
      labels: texts.reduce((widest, text) => Math.max(widest, textWidth(text)), 0) + 16,
      name: Math.min(WIDEST_PIECE, Math.max(...pieces)) + 8,
    };
  });
  // Labels are left of their axis, but those of the last one, the score, are right of it.
  const left = Math.max(48, needs[0].labels, needs[0].name / 2);
  const right = Math.max(56, needs.at(-1).labels, needs.at(-1).name / 2);
  const least = needs.slice(1).map((need, gap) => {
    const labels = need === needs.at(-1) ? 0 : need.labels;
    return Math.max(NARROWEST_GAP, labels, (need.name + needs[gap].name) / 2);
  });
  const gaps = widened(least, available - left - right);
  // Two neighbours share what their gap has to spare.
  const spare = gaps.map((gap, index) => gap - (needs[index].name + needs[index + 1].name) / 2);
  const lines = needs.map(({ name }, index) => {
    const before = index ? spare[index - 1] : 2 * left - name;
    return wrapped(names[index], name + Math.min(before, spare[index] ?? 2 * right - name) - 7);
  });
  const top = 19 + NAME_LINE * Math.max(...lines.map(({ length }) => length));
  const labels = Math.min(MOST_LABELS, Math.max(...axes.map(({ axis }) => axis.labelCount)));
  const bottom = top + Math.max(SHORTEST_AXIS, LABEL_LINE * labels);
  let x = left;
  axes.forEach((entry, index) => {
    x += gaps[index - 1] ?? 0;
    entry.layout = { x, top, bottom, lines: lines[index], ticks: needs[index].ticks };
  });
  return { width: Math.floor(x + right), height: bottom + 8 };
}

// As even as can be, with none under its least.
function widened(least, total) {
  let [rest, count] = [total, least.length];
  for (const gap of [...least].sort((a, b) => b - a)) {
    if (gap <= rest / count) break;
    [rest, count] = [rest - gap, count - 1];
  }
  return least.map((gap) => (count ? Math.max(gap, rest / count) : gap));
}
