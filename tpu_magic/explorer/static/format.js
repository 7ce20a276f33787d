// Numbers and names as short text.

export function formatNumber(value, digits = 4) {
  if (value === undefined) return "";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "-∞";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e6)) {
    const text = roundedTo(value, digits).toExponential(digits - 1);
    return text.replace(/\.?0*e\+?/, "e");
  }
  return String(roundedTo(value, Math.max(digits, String(Math.floor(size)).length)));
}

// As in Python, an exact half goes to the even digit: 17 of 32 is 0.5312 in Keras's log too.
function roundedTo(value, digits) {
  const [figures, power] = value.toExponential(digits + 30).split("e");
  const staysDown = /[02468]\.?50{30}$/.test(figures);
  return Number(staysDown ? `${figures.slice(0, -31)}e${power}` : value.toPrecision(digits));
}

export const formatSpread = (value) => formatNumber(value, 2);

export function formatSeconds(seconds) {
  if (!Number.isFinite(seconds)) return "";
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  const whole = Math.round(seconds);
  return `${Math.floor(whole / 60)} min ${String(whole % 60).padStart(2, "0")} s`;
}

export const formatCount = (count) => count.toLocaleString("en-US");

export const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
