// One brushable axis of the parallel coordinates, for the pointer and for the keyboard.
import { NAME_LINE } from "./axes-layout.js";
import { pointerIn, refill, svg } from "./dom.js";
import { thinned } from "./scales.js";

const GRIP = 16; // Half the width that takes the pointer, in pixels.
const CLICK = 4; // A drag shorter than this is a click.
const SNAP = 5; // A drag that ends this short of a tick takes it in.
const HELP = "Up and Down choose a range, with Shift they widen it, and Escape clears it.";

export class BrushAxis {
  constructor(store, key, surface) {
    this.store = store;
    this.key = key;
    this.surface = surface;
    this.drawing = svg("g");
    this.grip = svg("rect", { class: "tmx-grip", x: -GRIP, width: 2 * GRIP });
    this.element = svg(
      "g",
      {
        class: "tmx-axis",
        tabindex: 0,
        role: "group",
        "data-key": key,
        onpointerdown: (event) => this.#press(event),
        onpointermove: (event) => this.#drag(event),
        onpointerup: (event) => this.#release(event),
        onpointercancel: () => (this.gesture = null),
        onkeydown: (event) => this.#type(event),
      },
      this.drawing,
      this.grip,
    );
  }

  // `layout` gives the axis's `x`, `top` and `bottom`, its name's `lines` and its `ticks`.
  draw(column, axis, layout) {
    Object.assign(this, { axis, layout });
    const { x, top, bottom, lines } = layout;
    const isScore = column.kind === "score";
    this.ticks = layout.ticks;
    this.element.setAttribute("transform", `translate(${x},0)`);
    this.element.setAttribute("aria-label", `${column.name} axis. ${HELP}`);
    this.grip.setAttribute("y", top - 6);
    this.grip.setAttribute("height", bottom - top + 12);
    const hints = [axis.line?.log && "log", isScore && axis.line && "best at top"].filter(Boolean);
    refill(
      this.drawing,
      svg(
        "text",
        { class: "tmx-axis-name" },
        lines.map((line, index) =>
          svg("tspan", { x: 0, y: top - 20 - NAME_LINE * (lines.length - 1 - index) }, line),
        ),
        svg("title", {}, column.name),
      ),
      svg("text", { class: "tmx-axis-hint", y: top - 8 }, hints.join(", ")),
      this.#spans().map(([from, to]) =>
        svg("rect", {
          class: "tmx-brush",
          x: -7,
          width: 14,
          rx: 3,
          y: this.y(to),
          height: Math.max(2, this.y(from) - this.y(to)),
        }),
      ),
      svg("line", { class: "tmx-spine", y1: top, y2: bottom }),
      thinned(this.ticks, () => 12 / (bottom - top)).map(({ place, label, text }) => [
        svg("line", { class: "tmx-spine", x1: -3, x2: 3, y1: this.y(place), y2: this.y(place) }),
        svg(
          "text",
          {
            class: "tmx-tick",
            x: isScore ? 10 : -10,
            y: this.y(place) + 3.5,
            "text-anchor": isScore ? "start" : "end",
          },
          text,
          svg("title", {}, label),
        ),
      ]),
    );
  }

  y(place) {
    return this.layout.bottom - place * (this.layout.bottom - this.layout.top);
  }

  #spans() {
    const brush = this.store.choices.brushes.get(this.key);
    return brush ? this.axis.spans(brush) : [];
  }

  #isBrushed(place) {
    return this.#spans().some(([from, to]) => place >= from && place <= to);
  }

  #snapped(...ends) {
    const reach = SNAP / (this.layout.bottom - this.layout.top);
    const [from, to] = [Math.min(...ends), Math.max(...ends)];
    const near = this.ticks
      .map(({ place }) => place)
      .filter((place) => place >= from - reach && place <= to + reach);
    return [Math.min(from, ...near), Math.max(to, ...near)];
  }

  #placeOf(event) {
    const { top, bottom } = this.layout;
    return (bottom - pointerIn(this.surface, event)[1]) / (bottom - top);
  }

  #cover(from, to, closed) {
    const brush = this.axis.brush(Math.min(from, to), Math.max(from, to), this.ticks, closed);
    if (!brush.range && !brush.ids.length) this.#clear();
    else this.store.choose((choices) => choices.brushes.set(this.key, brush));
  }

  #clear() {
    this.store.choose((choices) => choices.brushes.delete(this.key));
  }

  // Each tick owns the stretch that is nearer to it than to its neighbours, and no later value.
  #coverTicks(first, last) {
    const between = (i) => this.axis.border(this.ticks[i - 1], this.ticks[i]);
    const [low, high] = [Math.min(first, last), Math.max(first, last)];
    this.#cover(
      low === 0 ? 0 : between(low),
      high === this.ticks.length - 1 ? 1 : between(high + 1),
      true,
    );
  }

  #press(event) {
    if (event.button !== 0) return;
    const start = this.#placeOf(event);
    const spans = this.#spans();
    const held = this.#isBrushed(start) && [spans[0][0], spans.at(-1)[1]];
    this.gesture = { start, held, startY: event.clientY, moved: false };
    this.element.setPointerCapture(event.pointerId);
  }

  #drag(event) {
    const { gesture } = this;
    if (!gesture || !(gesture.moved ||= Math.abs(event.clientY - gesture.startY) >= CLICK)) return;
    const place = this.#placeOf(event);
    if (!gesture.held) return this.#cover(...this.#snapped(gesture.start, place));
    const [from, to] = gesture.held;
    const shift = Math.min(Math.max(place - gesture.start, -from), 1 - to);
    this.#cover(from + shift, to + shift);
  }

  // A click brushes the nearest tick. On the brush, or for a second time, it clears the axis.
  #release(event) {
    const { gesture } = this;
    this.gesture = null;
    if (!gesture || gesture.moved) return;
    if (gesture.held) return this.#clear();
    const brush = () => JSON.stringify(this.store.choices.brushes.get(this.key));
    const before = brush();
    const distances = this.ticks.map((tick) => Math.abs(tick.place - this.#placeOf(event)));
    this.anchor = this.cursor = distances.indexOf(Math.min(...distances));
    this.#coverTicks(this.anchor, this.cursor);
    if (brush() === before) this.#clear();
  }

  #type(event) {
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (!step && event.key !== "Escape") return;
    event.preventDefault();
    if (!step) return this.#clear();
    const last = this.ticks.length - 1;
    const resumes = this.store.choices.brushes.has(this.key) && this.cursor !== undefined;
    this.cursor = resumes ? Math.min(Math.max(this.cursor + step, 0), last) : step > 0 ? 0 : last;
    if (!resumes || !event.shiftKey) this.anchor = this.cursor;
    this.#coverTicks(this.anchor, this.cursor);
  }
}
