// Light or dark, as the host is, and the colours that canvases need.

export const SHADES = 12;

// Viridis, which keeps its order under every kind of colour blindness. It runs from the best
// trial to the worst, and the best end is the one that stands out from the background.
const VIRIDIS = ["#440154", "#443983", "#31688e", "#21918c", "#35b779", "#90d743", "#fde725"];
const RAMPS = { light: VIRIDIS.slice(0, 6), dark: VIRIDIS.slice(1).reverse() };
const MUTED = { light: "#d9dde3", dark: "#363b43" };
const RUNNING = { light: "#c2528f", dark: "#f0a0cd" };

export const channelsOf = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

function shadesOf(ramp) {
  const stops = ramp.map(channelsOf);
  return Array.from({ length: SHADES }, (_, shade) => {
    const place = (shade / (SHADES - 1)) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    const mixed = stops[below].map(
      (value, i) => value + (stops[below + 1][i] - value) * (place - below),
    );
    return `#${mixed.map((value) => Math.round(value).toString(16).padStart(2, "0")).join("")}`;
  });
}

// `shades[SHADES]`, one past the ramp, is for trials without a score.
export function paletteOf(theme) {
  return {
    shades: [...shadesOf(RAMPS[theme]), "#8b939e"],
    muted: MUTED[theme],
    running: RUNNING[theme],
  };
}

// By rank, so that one exploded loss does not leave all other trials the same colour.
export function shadeOf(trial, store) {
  return trial.rank === undefined ? SHADES : Math.floor((trial.rank / store.scored) * SHADES);
}

// Calls `listener` with "light" or "dark", now and on every change. Returns how to stop.
export function watchTheme(followsSystem, listener) {
  const { body, documentElement: page } = document;
  const system = matchMedia("(prefers-color-scheme: dark)");
  let current;
  const check = () => {
    const dark =
      body.dataset.jpThemeLight === "false" || // JupyterLab and Notebook 7
      page.getAttribute("theme") === "dark" || // Colab
      body.classList.contains("vscode-dark") ||
      (followsSystem && system.matches);
    const theme = dark ? "dark" : "light";
    if (theme !== current) listener((current = theme));
  };
  const observer = new MutationObserver(check);
  for (const element of [body, page]) observer.observe(element, { attributes: true });
  system.addEventListener("change", check);
  check();
  return () => {
    observer.disconnect();
    system.removeEventListener("change", check);
  };
}
