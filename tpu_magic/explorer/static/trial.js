// One trial, finished or running, as the views see it.

const optional = (value) => (value === undefined ? undefined : Number(value));

export class Trial {
  constructor(row, params) {
    this.number = row.number;
    this.status = row.status ?? "running";
    this.params = params;
    this.metrics = new Map((row.metrics ?? []).map(([name, value]) => [name, Number(value)]));
    this.curves = new Map(row.history);
    this.epochs = Math.max(0, ...[...this.curves.values()].map(packedLength));
    this.duration = optional(row.duration);
    this.compile = optional(row.compile);
    this.train = optional(row.train);
    this.error = row.error;
    this.traceback = row.traceback;
    this.notices = row.notices ?? [];
    this.ordinary = row.ordinary;
    this.score = NaN;
    this.rank = undefined;
  }

  // The points `[epoch, value]`. Curves stay packed until drawn, and most never are.
  curve(name) {
    if (typeof this.curves.get(name) === "string") {
      const values = unpack(this.curves.get(name));
      // With `validation_freq`, Keras's history is shorter and does not say which epochs it has.
      const period = Math.floor(this.epochs / values.length);
      const points = Array.from(values, (value, index) => [(index + 1) * period, value]);
      this.curves.set(name, points);
    }
    return (this.curves.get(name) ?? []).filter(Boolean);
  }

  recordEpoch(index, logs) {
    this.epochs = Math.max(this.epochs, index + 1);
    for (const [name, value] of logs) {
      if (!this.curves.has(name)) this.curves.set(name, []);
      this.curves.get(name)[index] = [index + 1, Number(value)];
      this.metrics.set(name, this.curves.get(name).at(-1)[1]);
    }
  }
}

const packedLength = (text) => Math.floor((text.length * 3) / 16);

function unpack(text) {
  const bytes = atob(text);
  const buffer = new Uint8Array(bytes.length);
  for (let i = 0; i < bytes.length; i++) buffer[i] = bytes.charCodeAt(i);
  return new Float32Array(buffer.buffer);
}
