// Reads the filter's text, such as `relu (lr<0.01 or units=32,64) and layers=[64, 32]`.
// It gives alternatives, each a list of terms. A term is a `{ word }`, a `{ group }` of further
// alternatives, a `{ fault }`, or `{ name, column, operator, values }`.

const OPERATOR = /^\s*(<=|>=|!=|==|<|>|=)\s*/;
const SEPARATOR = /^[\s,&]+/;
const WORD_END = /^([\s,&]|$)/;
const JOINER = /^(or|\|\|?|and)$/i;
const ANOTHER_VALUE = /^(\s*,\s*(or\s+)?|\s+(or|\|\|?)\s+)/i;
const PIECES = /"[^"]*"|'[^']*'|`[^`]*`|!=|[^]/g;

// What the axes call the cells that have no value.
export const [UNSCORED, UNSET] = ["no score", "not set"];

export const unquoted = (text) => text.replace(/^(["'`])(.*)\1$/, "$2");

// `fits(column, word)` says whether a word that follows one of the column's values is another.
export function parseFilter(text, columns, fits) {
  const alternatives = [[]];
  for (const term of new TermReader(text, columns, fits).terms()) {
    if (!JOINER.test(term.word)) alternatives.at(-1).push(term);
    else if (term.word.toLowerCase() !== "and") alternatives.push([]);
  }
  return alternatives.filter((terms) => terms.length);
}

// Known names and values are matched whole, so they may hold spaces and signs without quotes.
class TermReader {
  constructor(text, columns, fits) {
    this.fits = fits;
    this.rest = text;
    this.columns = columns;
    this.headings = columns.map(({ heading }) => heading);
  }

  *terms() {
    while ((this.rest = this.rest.replace(SEPARATOR, ""))) yield this.#group() ?? this.#term();
  }

  #take(length) {
    const taken = this.rest.slice(0, length);
    this.rest = this.rest.slice(length);
    return taken;
  }

  // Brackets that hold only values, as `(64, 32)` and `[64]` do, are a word.
  #group() {
    const { rest } = this;
    if (!/^[([]/.test(rest) || knownLength(rest, this.headings, OPERATOR)) return undefined;
    const length = bracketLength(rest);
    if (!length) return { fault: `“${this.#take(rest.length)}” lacks a closing bracket.` };
    const inside = rest.slice(1, length - 1);
    if (!/[<>=]|\s(or|and|\|\|?)\s/i.test(inside) && /^\[|^\(\)|,/.test(rest.slice(0, length)))
      return undefined;
    this.#take(length);
    return { group: parseFilter(inside, this.columns, this.fits) };
  }

  #term() {
    const { rest } = this;
    const name = this.#take(
      knownLength(rest, this.headings, OPERATOR) ||
        knownLength(rest, [UNSCORED], WORD_END) ||
        wordLength(rest) ||
        rest.search(/\s|$/),
    );
    const [sign, operator] = OPERATOR.exec(this.rest) ?? [""];
    this.#take(sign.length);
    if (!operator) return { word: name };
    const column = this.#columnCalled(unquoted(name));
    const labels = [...(column?.levels?.keys() ?? []), UNSCORED, UNSET];
    const values = /[<>]/.test(operator)
      ? [this.#take(valueLength(this.rest, labels))]
      : this.#values(labels, column);
    return { name, column, operator, values };
  }

  #columnCalled(name) {
    const { columns } = this;
    return (
      columns.find(({ heading }) => heading === name) ??
      columns.find(({ heading }) => heading.toLowerCase() === name.toLowerCase()) ??
      columns.find(({ key }) => key === "score" && key === name.toLowerCase())
    );
  }

  // `16, 32`, `16 or 32` and `[16, 32]` are two values, unless the column itself holds lists.
  #values(labels, column) {
    const values = [this.#take(valueLength(this.rest, labels))];
    for (let joint; (joint = ANOTHER_VALUE.exec(this.rest)?.[0]); ) {
      if (!this.#isValue(this.rest.slice(joint.length), labels, column)) break;
      this.#take(joint.length);
      values.push(this.#take(valueLength(this.rest, labels)));
    }
    if (labels.some((label) => /^[([{]/.test(label))) return values;
    return values.flatMap((value) => {
      const items = new TermReader(/^[([{](.+)[)\]}]$/.exec(value)?.[1].trim() ?? "", []);
      const inside = items.rest ? items.#values(labels) : [];
      return inside.length && !items.rest.replace(SEPARATOR, "") ? inside : [value];
    });
  }

  // Whether the text goes on with a value, and not with a term of its own.
  #isValue(text, labels, column) {
    const word = text.slice(0, valueLength(text, labels));
    if (!word || JOINER.test(word) || word.toLowerCase() === UNSCORED) return false;
    if (knownLength(text, this.headings, OPERATOR)) return false;
    if (OPERATOR.test(text.slice(word.length)) || /^[([].*[<>=]/.test(word)) return false;
    return !column || word.toLowerCase() === UNSET || this.fits(column, word);
  }
}

const valueLength = (text, labels) => knownLength(text, labels, WORD_END) || wordLength(text);

// The length of the longest of `words` that starts the text, with `follower` after it.
function knownLength(text, words, follower) {
  const starts = (word) =>
    text.toLowerCase().startsWith(word.toLowerCase()) && follower.test(text.slice(word.length));
  return words.filter(starts).reduce((most, word) => Math.max(most, word.length), 0);
}

// Each character or quotation, with the number of brackets that are open before it.
function* nestedPieces(text) {
  let depth = 0;
  for (const { 0: piece, index } of text.matchAll(PIECES)) {
    yield { piece, index, depth };
    if (piece.length === 1) depth += "([{".includes(piece) - ")]}".includes(piece);
  }
}

// A word ends at a space, a sign or a comma that is outside all quotes and brackets.
function wordLength(text) {
  const ends = ({ piece, depth }) => depth <= 0 && /^([\s,&<>=]|!=)$/.test(piece);
  return [...nestedPieces(text)].find(ends)?.index ?? text.length;
}

// Up to the bracket that closes the first one, or 0 if none does.
function bracketLength(text) {
  const closes = ({ piece, depth }) => depth === 1 && /^[)\]}]$/.test(piece);
  return ([...nestedPieces(text)].find(closes)?.index ?? -1) + 1;
}
