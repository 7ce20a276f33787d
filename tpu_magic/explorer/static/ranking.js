// The order of trials. As in board.py, only a completed trial with a finite value competes.

// Gives each trial its `score` and `rank`, and returns them best first. The earlier wins a tie.
// The pruned come next, by the value at which they were stopped, and then the rest by number.
export function rankTrials(trials, { metric, maximizes }) {
  const [scored, pruned, others] = [[], [], []];
  for (const trial of trials) {
    const value = trial.metrics.get(metric);
    const competes = trial.status === "completed" && Number.isFinite(value);
    trial.score = competes ? value : NaN;
    trial.rank = undefined;
    const wasPruned = trial.status === "pruned" && Number.isFinite(value);
    (competes ? scored : wasPruned ? pruned : others).push(trial);
  }
  const sign = maximizes ? -1 : 1;
  scored.sort((a, b) => sign * (a.score - b.score) || a.number - b.number);
  scored.forEach((trial, rank) => (trial.rank = rank));
  pruned.sort((a, b) => sign * (a.metrics.get(metric) - b.metrics.get(metric)));
  others.sort((a, b) => a.number - b.number);
  return { ranked: scored.concat(pruned, others), scored: scored.length };
}

// Gives each finalist its line of the confirmation, and returns them in its order.
export function markFinalists(trials, confirmation) {
  const lines = (confirmation?.finalists ?? []).filter(({ number }) => trials.has(number));
  return lines.map((line, place) => {
    const [mean, low, high] = [line.mean, line.low, line.high].map(Number);
    const trial = trials.get(line.number);
    trial.finalist = { ...line, place, mean, low, high, holds: Number.isFinite(mean) };
    return trial;
  });
}

// What was confirmed outranks the scores of the search.
export function finalistsFirst(trials) {
  const leads = (trial) => trial.finalist?.holds;
  const finalists = trials.filter(leads).sort((a, b) => a.finalist.place - b.finalist.place);
  return finalists.length ? finalists.concat(trials.filter((trial) => !leads(trial))) : trials;
}
