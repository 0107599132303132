// Numbers and times for people.

import { secondsSince } from "./clock.js";

export const NONE = "–";

/** Made at its first use: the first takes long, and a page's requests can be on their way by then. */
export function numberFormat(options) {
  let made;
  return (value) => (made ??= new Intl.NumberFormat("en", options)).format(value);
}

const whole = numberFormat();
const compact = numberFormat({ notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => (value == null ? NONE : whole(value));
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? NONE : `${Math.round(share * 100)}%`);

/** A metric. NaN and the infinities arrive as strings. */
export function number(given, digits = 4) {
  if (given == null) return NONE;
  const value = Number(given);
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  const rounded = Number(value.toPrecision(digits));
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return rounded.toExponential();
  if (size >= 1e5 && digits < 6) return compact(value);
  return size >= 1000 ? whole(Math.round(value)) : String(rounded);
}

/** The unit that suits this many bytes, as [size, name]. */
export function byteUnit(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 5);
  return [1024 ** power, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]];
}

export function bytes(size) {
  const [unit, name] = byteUnit(size);
  return `${number(size / unit, 3)} ${name}`;
}

/** The two largest units, as in `3 h 20 min`. */
export function duration(seconds) {
  if (seconds == null) return NONE;
  const total = Math.max(0, Math.round(seconds));
  const parts = [
    [Math.floor(total / 86400), "d"],
    [Math.floor(total / 3600) % 24, "h"],
    [Math.floor(total / 60) % 60, "min"],
    [total % 60, "s"],
  ];
  const first = parts.findIndex(([value]) => value > 0);
  if (first < 0) return "0 s";
  const shown = parts.slice(first, first + 2).filter(([value]) => value > 0);
  return shown.map((part) => part.join(" ")).join(" ");
}

export function ago(time) {
  if (time == null) return NONE;
  const seconds = secondsSince(time);
  return seconds < 5 ? "just now" : `${duration(seconds).split(" ", 2).join(" ")} ago`;
}

/** Local time, as `2026-03-01 14:05:09`. */
export function moment(time) {
  const date = new Date(time);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19).replace("T", " ");
}
