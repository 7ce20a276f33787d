// A plot with a dot for each scored trial: grey outside the selection, and the best on top.
// One that breaks a constraint is hollow. Its owner may have it show the pruned trials too.
import { refill, svg } from "./dom.js";
import { Plot, REACH, circlePath } from "./plot.js";
import { channelsOf, shadeOf } from "./theme.js";

const FEW_DOTS = 400; // More are stamped straight into pixels, which is many times faster.

export class Scatter extends Plot {
  constructor(store, description) {
    super(store, description);
    this.line = this.front.insertBefore(svg("path", { class: "tmx-record" }), this.overlay);
    this.spots = new Map();
  }

  // `spotOf(trial)` is `[x, y]` in pixels. It is asked once a layout, not once a brush.
  place(spotOf, pruned = []) {
    const trials = [...this.store.ranked.slice(0, this.store.scored), ...pruned];
    this.spots = new Map(trials.map((trial) => [trial, spotOf(trial)]));
  }

  drawDots(palette) {
    const { store } = this;
    const context = this.clear();
    const chosen = store.selected.filter((trial) => this.spots.has(trial)).reverse();
    if (this.spots.size > FEW_DOTS) return this.#stampDots(context, palette, chosen);
    const dot = ([x, y]) => context.fill(new Path2D(circlePath(x, y, 3)));
    context.fillStyle = palette.muted;
    if (store.hasSelection) this.spots.forEach(dot);
    context.globalAlpha = 0.85;
    for (const trial of chosen) {
      context.fillStyle = context.strokeStyle = palette.shades[shadeOf(trial, store)];
      const spot = this.spots.get(trial);
      if (trial.breaks.length) context.stroke(new Path2D(circlePath(...spot, 3)));
      else dot(spot);
    }
  }

  // Rings the highlighted trial's dot.
  ring() {
    const spot = this.spots.get(this.store.highlighted);
    refill(
      this.overlay,
      spot?.every(Number.isFinite) && svg("path", { class: "tmx-highlight", d: circlePath(...spot, 5.5) }),
    );
  }

  trialAt(x, y) {
    let [nearest, least] = [undefined, REACH];
    for (const trial of this.store.selected) {
      const spot = this.spots.get(trial);
      const distance = spot ? Math.hypot(spot[0] - x, spot[1] - y) : Infinity;
      if (distance < least) [nearest, least] = [trial, distance];
    }
    return nearest;
  }

  #stampDots(context, palette, chosen) {
    const { width, height } = this.canvas;
    if (!width) return;
    const side = Math.round(2 * this.ratio);
    const stamp = (pixels, spot, colour) => {
      if (Number.isNaN(spot[0])) return;
      const corner =
        Math.round(spot[1] * this.ratio - side / 2) * width +
        Math.round(spot[0] * this.ratio - side / 2);
      for (let down = 0; down < side; down++) {
        for (let across = 0; across < side; across++)
          pixels[corner + down * width + across] = colour;
      }
    };
    const image = context.createImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    if (this.store.hasSelection) {
      const grey = pixelOf(palette.muted);
      for (const spot of this.spots.values()) stamp(pixels, spot, grey);
    }
    const shades = palette.shades.map(pixelOf);
    for (const trial of chosen)
      stamp(pixels, this.spots.get(trial), shades[shadeOf(trial, this.store)]);
    context.putImageData(image, 0, 0);
  }
}

const pixelOf = (colour) => new Uint32Array(new Uint8Array([...channelsOf(colour), 255]).buffer)[0];
