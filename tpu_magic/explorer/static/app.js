// Puts the views on the page, and redraws them at most once a frame.
import { BestSoFarView } from "./best-so-far.js";
import { CurvesView } from "./curves.js";
import { DetailView } from "./detail.js";
import { html } from "./dom.js";
import { HeaderView } from "./header.js";
import { EffectsView, ImportanceView } from "./influence.js";
import { LeaderboardView } from "./leaderboard.js";
import { ParallelView } from "./parallel.js";
import { paletteOf, watchTheme } from "./theme.js";
import { ToolbarView } from "./toolbar.js";

// Returns a function that takes the explorer off the page again.
export function mount(parent, store, { followsSystemTheme }) {
  const views = [
    new HeaderView(store),
    new ToolbarView(store),
    new ParallelView(store),
    new LeaderboardView(store),
    new DetailView(store),
    new CurvesView(store, () => schedule("progress")),
    new BestSoFarView(store),
    new ImportanceView(store),
    new EffectsView(store),
  ];
  const layout = html(
    "div",
    { class: "tmx-layout" },
    views.map((view) => view.element),
  );
  // To a notebook, a letter or an arrow typed here would be a command, such as "delete cell".
  const root = html(
    "div",
    {
      class: "tmx",
      "data-lm-suppress-shortcuts": "true",
      onkeydown: (event) => event.stopPropagation(),
    },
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
    const pending = changes;
    changes = new Set();
    for (const view of views) view.draw(palette, pending);
    root.dataset.drawn = store.trials.size;
  }

  // A row that is redrawn between press and release would swallow the click.
  const listening = new AbortController();
  root.addEventListener(
    "pointerdown",
    (event) => (pressed = event.button === 0 && !!event.target.closest("table, .tmx-menu")),
  );
  for (const type of ["pointerup", "pointercancel"]) {
    const release = () => {
      if (pressed) schedule("focus");
      pressed = false;
    };
    addEventListener(type, release, { capture: true, signal: listening.signal });
  }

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
