// Tells the kernel what is selected, and whether that is on show. Reports are messages and not
// state, because a browser holds back changes of state while the kernel is busy, and later cells
// overtake them.

const REST_MS = 80; // A drag reports to Python when it rests, not at every pixel.

function afterRest(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, REST_MS);
  };
}

// Reports each new choice, and once more when the scan has ended. The newest choice of any tab
// comes back as `selection`, and all tabs follow it.
export function shareSelection(model, store, link) {
  const versionOf = (report) => report && JSON.stringify([report.stamp, report.final, report.rule]);
  const known = () => JSON.parse(model.get("selection"));
  let [stamp, chosen] = [0, JSON.stringify(store.choices)];
  // That nothing was chosen yet is no news: the user may well queue a cell first, and then choose.
  let sent = versionOf({ stamp, final: false, rule: null });

  const send = () => {
    const choices = JSON.stringify(store.choices);
    if (choices !== chosen) [stamp, chosen] = [Math.max(Date.now(), stamp + 1), choices];
    const final = Boolean(link.isComplete);
    const report = { stamp, final, rule: store.rule, choices: JSON.parse(choices) };
    if ([sent, versionOf(known())].includes(versionOf(report))) return;
    sent = versionOf(report);
    link.send({ kind: "selection", report });
  };
  const follow = () => {
    const newest = known();
    if (!(newest?.stamp > stamp)) return;
    store.choose((choices) => choices.restore(newest.choices));
    [stamp, chosen] = [newest.stamp, JSON.stringify(store.choices)];
  };
  const sendSoon = afterRest(send);
  store.subscribe((change) => change !== "focus" && sendSoon());
  model.on("change:selection", follow);
  follow();
  send();
}

// Returns a function that takes +1 for each view that is drawn, and -1 for each that is removed.
export function sharePresence(model, link) {
  let views = 0;
  const tell = afterRest(() =>
    link.send({ kind: "presence", present: views > 0, display: model.get("display_count") }),
  );
  // Another tab has lost its last view, but this one has not.
  model.on("change:is_hidden", () => views > 0 && model.get("is_hidden") && tell());
  tell();
  return (change) => {
    views += change;
    tell();
  };
}
