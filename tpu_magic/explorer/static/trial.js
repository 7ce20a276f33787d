// One trial, finished or running, as the views see it.

const numbers = (pairs = []) => new Map(pairs.map(([name, value]) => [name, Number(value)]));

export class Trial {
  constructor(row, params) {
    this.number = row.number;
    this.status = row.status;
    this.params = params;
    this.metrics = numbers(row.metrics);
    this.spread = numbers(row.spread);
    this.folds = row.folds ?? [];
    this.history = new Map(row.history);
    this.logged = new Map(row.logged); // The epochs of each series that skips some.
    this.longest = Math.max(0, ...[...this.history.values()].map(packedLength));
    this.epochs = row.epochs || this.longest;
    this.duration = Number(row.duration);
    this.compile = Number(row.compile);
    this.train = Number(row.train);
    this.error = row.error;
    this.traceback = row.traceback;
    this.notices = row.notices ?? [];
    this.ordinary = row.ordinary;
    this.score = Number(row.score); // NaN unless it completed with one.
    this.standing = row.standing; // By its score alone,
    this.final = row.final ?? row.standing; // and with the constraints.
    this.breaks = row.breaks ?? [];
    this.weights = row.weights;
    this.stop = row.stop; // Where it was pruned, such as "at epoch 3".
    this.rank = undefined;
    this.finalist = undefined; // Its line in the confirmation.
  }

  get failedAgain() {
    return this.finalist?.holds === false;
  }

  get canWin() {
    return !Number.isNaN(this.score) && !this.breaks.length && !this.failedAgain;
  }

  // Each curve is points `[epoch, value]`. They stay packed until drawn, and most never are.
  curves(name) {
    if (typeof this.history.get(name) === "string") {
      const values = unpack(this.history.get(name));
      // An older run, or a history that the function made itself, does not say which it skips.
      const period = Math.floor(this.longest / values.length);
      const epochOf = (index) => this.logged.get(name)?.[index] ?? (index + 1) * period;
      const points = Array.from(values, (value, index) => [epochOf(index), value]);
      this.history.set(name, points);
    }
    return this.history.has(name) ? [this.history.get(name)] : [];
  }
}

// It has a curve for each of its evaluations that is training.
export class RunningTrial extends Trial {
  constructor(number, params) {
    super({ number, status: "running" }, params);
    this.evaluations = new Map();
    this.done = 0;
  }

  advance({ done, curves }) {
    const earlier = this.evaluations;
    [this.done, this.epochs, this.evaluations] = [done, 0, new Map()];
    for (const { serial, first, values } of curves) {
      const evaluation = earlier.get(serial) ?? { epochs: 0, points: new Map() };
      for (const [name, packed] of values) {
        if (!evaluation.points.has(name)) evaluation.points.set(name, []);
        unpack(packed).forEach((value, index) => {
          evaluation.epochs = Math.max(evaluation.epochs, first + index + 1);
          if (Number.isNaN(value)) return; // Such as an epoch without validation.
          evaluation.points.get(name)[first + index] = [first + index + 1, value];
          this.metrics.set(name, value);
        });
      }
      this.evaluations.set(serial, evaluation);
      this.epochs = Math.max(this.epochs, evaluation.epochs);
    }
  }

  curves(name) {
    return [...this.evaluations.values()].map(({ points }) =>
      (points.get(name) ?? []).filter(Boolean),
    );
  }
}

const packedLength = (text) => Math.floor((text.length * 3) / 16);

function unpack(text) {
  const bytes = atob(text);
  const buffer = new Uint8Array(bytes.length);
  for (let i = 0; i < bytes.length; i++) buffer[i] = bytes.charCodeAt(i);
  return new Float32Array(buffer.buffer);
}
