// The order of trials. Python decides it, and gives each trial a `standing` to sort by.

const by = (standing) => (a, b) => {
  const [one, other] = [standing(a), standing(b)];
  return one.reduce((gap, part, place) => gap || part - other[place], 0);
};

// By the search's own scores, best first. Those with a score lead, and get their `rank`.
export function rankTrials(trials) {
  const ranked = [...trials].sort(by((trial) => trial.standing));
  let scored = 0;
  for (const trial of ranked) trial.rank = Number.isNaN(trial.score) ? undefined : scored++;
  return { ranked, scored };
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

// The order that names the winner: it knows of the confirmation and of constraints.
export function finalOrder(trials) {
  if (!trials.some((trial) => trial.finalist || trial.breaks.length)) return trials;
  return [...trials].sort(by((trial) => trial.finalist?.standing ?? trial.final));
}
