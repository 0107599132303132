// Axes: from values to pixels and back, and where the ticks go.

import { duration, numberFormat } from "../lib/format.js";

const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
const DAY = 86400;

/** `kind` is linear, log, whole (ticks on integers only) or time (seconds). */
export function scale(kind, [low, high], [start, end]) {
  const [forward, back] = kind === "log" ? [Math.log10, (v) => 10 ** v] : [(v) => v, (v) => v];
  const origin = forward(low);
  const perPixel = (forward(high) - origin) / (end - start);
  return {
    low,
    high,
    toPixel: (value) => start + (forward(value) - origin) / perPixel,
    toValue: (pixel) => back(origin + (pixel - start) * perPixel),
    ticks: (most) => (kind === "log" && high / low > 20 ? logTicks(low, high, most) : evenTicks(kind, low, high, most)),
  };
}

/** The range with some air around it; a flat one is opened up. */
export function padded(kind, [low, high]) {
  if (kind === "log") {
    const air = (high / low) ** 0.06;
    return air > 1 + 1e-9 ? [low / air, high * air] : [low / 1.1, high * 1.1];
  }
  const size = Math.max(Math.abs(low), Math.abs(high));
  const air = high - low > size * 1e-9 ? (high - low) * 0.06 : size * 0.1 || 1;
  return [low >= 0 ? Math.max(low - air, 0) : low - air, high + air];
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

function evenTicks(kind, low, high, most) {
  const least = (high - low) / most;
  let step = roundStep(kind === "whole" ? Math.max(least, 1) : least);
  if (kind === "time") step = TIME_STEPS.find((s) => s >= least) ?? DAY * roundStep(Math.max(least / DAY, 1));
  const first = Math.ceil(low / step);
  const values = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
  return kind === "time" ? values.map((value) => ({ value, label: duration(value) })) : labelled(values);
}

function logTicks(low, high, most) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const powers = Array.from({ length: last - first + 1 }, (_, i) => 10 ** (first + i));
  const factors = Math.log10(high / low) * 2 <= most ? [1, 3] : [1];
  const values = powers.flatMap((power) => factors.map((f) => f * power)).filter((v) => v >= low && v <= high);
  const stride = Math.ceil(values.length / most);
  return labelled(values.filter((_, i) => i % stride === 0));
}

const plain = numberFormat({ maximumSignificantDigits: 12 });
const compact = numberFormat({ notation: "compact", maximumSignificantDigits: 12 });

/** Exact, so that the ticks of a deep zoom differ, and all in the notation that is shortest. */
function labelled(values) {
  const sizes = values.map(Math.abs).filter(Boolean);
  let format = plain;
  if (sizes.some((size) => size >= 1e4) && (sizes[0] >= 1e7 || values.every((v) => compact(v).length <= 6))) {
    format = compact;
  }
  if (sizes.some((size) => size >= 1e15 || size < 1e-3)) {
    format = (value) => (value ? Number(value.toPrecision(12)).toExponential() : "0");
  }
  return values.map((value) => ({ value, label: format(value) }));
}
