// Puts the views on the page, and redraws them at most once a frame.
import { AdviceView } from "./advice.js";
import { BestSoFarView } from "./best-so-far.js";
import { ConfirmationView } from "./confirmation.js";
import { CurvesView } from "./curves.js";
import { DetailView } from "./detail.js";
import { html } from "./dom.js";
import { EffectsView } from "./effects.js";
import { HeaderView } from "./header.js";
import { ImportanceView } from "./importance.js";
import { LeaderboardView } from "./leaderboard.js";
import { ParallelView } from "./parallel.js";
import { SourceView } from "./source.js";
import { paletteOf, watchTheme } from "./theme.js";
import { ToolbarView } from "./toolbar.js";
import { TradeOffView } from "./trade-off.js";

const MOST_BESIDE_DETAIL = 7; // With more parameters, the leaderboard takes the whole width.
const NO_SHORTCUTS = "data-lm-suppress-shortcuts";

const isSave = (event) => (event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "s";

// Returns a function that takes the explorer off the page again.
export function mount(parent, store, { followsSystemTheme }) {
  const views = [
    new HeaderView(store),
    new ConfirmationView(store),
    new AdviceView(store),
    new ToolbarView(store),
    new ParallelView(store),
    new LeaderboardView(store),
    new DetailView(store),
    new CurvesView(store, () => schedule("progress")),
    new BestSoFarView(store),
    new ImportanceView(store),
    new EffectsView(store),
    new TradeOffView(store, () => schedule("trials")),
    new SourceView(store),
  ];
  const layout = html(
    "div",
    { class: "tmx-layout" },
    views.map((view) => view.element),
  );
  // To a notebook, a letter or an arrow typed here would be a command, such as "delete cell".
  const root = html(
    "div",
    { class: "tmx", onkeydown: (event) => isSave(event) || event.stopPropagation() },
    layout,
  );
  parent.append(root);

  let [changes, frame, palette, width, pressed] = [new Set(), 0, undefined, 0, false];

  function schedule(change) {
    changes.add(change);
    // New trials move the axes and may join the selection, so they imply every other change.
    if (change === "trials") changes.add("selection").add("progress");
    frame ||= requestAnimationFrame(draw);
  }

  function draw() {
    frame = 0;
    if (pressed || !root.clientWidth) return; // A release or a resize schedules it again.
    width = root.clientWidth;
    root.classList.toggle("tmx-wide", store.varying.length > MOST_BESIDE_DETAIL);
    const pending = changes;
    changes = new Set();
    for (const view of views) view.draw(palette, pending);
    root.dataset.drawn = store.trials.size;
  }

  // A row that is redrawn between press and release would swallow the click.
  const listening = new AbortController();
  root.addEventListener(
    "pointerdown",
    (event) =>
      (pressed = event.button === 0 && !!event.target.closest("table, .tmx-menu, .tmx-finalist")),
  );
  for (const type of ["pointerup", "pointercancel"]) {
    const release = () => {
      if (pressed) schedule("focus");
      pressed = false;
    };
    addEventListener(type, release, { capture: true, signal: listening.signal });
  }
  // JupyterLab looks for this attribute as soon as a key goes down, and must still get "save".
  addEventListener("keydown", (event) => root.toggleAttribute(NO_SHORTCUTS, !isSave(event)), {
    capture: true,
    signal: listening.signal,
  });

  const resizing = new ResizeObserver(
    () => (root.clientWidth !== width || changes.size) && schedule("trials"),
  );
  resizing.observe(root);
  const unsubscribe = store.subscribe(schedule);
  const unwatch = watchTheme(followsSystemTheme, (theme) => {
    root.dataset.theme = theme;
    palette = paletteOf(theme);
    schedule("trials");
  });

  return () => {
    cancelAnimationFrame(frame);
    listening.abort();
    resizing.disconnect();
    unsubscribe();
    unwatch();
    root.remove();
  };
}
