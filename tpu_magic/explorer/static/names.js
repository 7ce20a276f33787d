// Fitting users' long names and values into little room, so that they can still be told apart.

const FAMILY = '-apple-system, BlinkMacSystemFont, "Segoe UI", Roboto, Arial, sans-serif';
export const TICK_FONT = `11px ${FAMILY}`;
export const NAME_FONT = `600 12px ${FAMILY}`;

let ruler;

export function textWidth(text, font = TICK_FONT) {
  ruler ??= document.createElement("canvas").getContext("2d");
  if (ruler.asked !== font) ruler.font = ruler.asked = font;
  return ruler.measureText(text).width;
}

// Cuts texts to `most` characters, all in the same place and never so that two read alike.
// A number is never cut.
export function distinctLabels(texts, most) {
  const isLong = (text) => text.length > most && Number.isNaN(Number(text));
  const long = texts.filter(isLong);
  if (!long.length) return texts;
  let shared = 0;
  while (shared < long[0].length && long.every((text) => text[shared] === long[0][shared]))
    shared++;
  const from = Math.max(0, shared - 4);
  const cuts = [
    (text) => `${text.slice(0, most >> 1)}…${text.slice((most >> 1) + 1 - most)}`,
    (text) => `${text.slice(0, most - 1)}…`,
    (text) => `…${text.slice(1 - most)}`,
    (text) => `…${text.slice(from, from + most - 2)}…`,
  ];
  const attempts = cuts.map((cut) => texts.map((text) => (isLong(text) ? cut(text) : text)));
  return attempts.find((short) => new Set(short).size === new Set(texts).size) ?? texts;
}

// The pieces of a name between which a line may break: `learning_`, `rate`. But `val_loss` is one.
export const piecesOf = (name) =>
  name.split(/(?<=.{5})(?:(?<=[_\s./-])(?![_\s./-])|(?<=[a-z])(?=[A-Z]))/);

export function wrapped(name, pixels) {
  const fits = (text) => textWidth(text, NAME_FONT) <= pixels;
  const lines = [""];
  for (const piece of piecesOf(name).flatMap((word) => (fits(word) ? word : [...word]))) {
    if (lines.at(-1) && !fits(lines.at(-1) + piece)) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines;
}

// Children for an element whose text may break between its pieces.
export const breakable = (name) =>
  piecesOf(name).flatMap((piece, index) => [index > 0 && document.createElement("wbr"), piece]);
