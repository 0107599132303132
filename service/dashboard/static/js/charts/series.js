// Arithmetic on a curve's points. Lists of positions are sorted.

/** The index of the first item that is not below `value`, or the length. */
function firstFrom(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function nearest(sorted, value) {
  const after = Math.min(firstFrom(sorted, value), sorted.length - 1);
  return after > 0 && value - sorted[after - 1] < sorted[after] - value ? after - 1 : after;
}

/** Indexes of the points just outside [low, high], so that a line reaches both edges. */
export function around(sorted, [low, high]) {
  const last = sorted.length - 1;
  const after = firstFrom(sorted, high);
  return [Math.max(firstFrom(sorted, low) - 1, 0), Math.min(sorted[after] === high ? after + 1 : after, last)];
}

/** Where a step lies on a curve's x axis, or null outside the curve. */
export function positionOf(step, { steps, xs }) {
  const after = firstFrom(steps, step);
  if (steps[after] === step) return xs[after];
  if (after === 0 || after === steps.length) return null;
  const share = (step - steps[after - 1]) / (steps[after] - steps[after - 1]);
  return xs[after - 1] + share * (xs[after] - xs[after - 1]);
}

/**
 * An exponential moving average that is not drawn toward zero at its start. The past keeps `weight`
 * of its share for each `stride` along x, so that dense and sparse curves lag alike.
 */
export function smooth({ xs, ys }, weight, stride) {
  let [mean, total, previous] = [0, 0, -Infinity];
  return ys.map((y, index) => {
    if (!Number.isFinite(y)) return y;
    total = total * weight ** (Math.max(xs[index] - previous, 0) / stride) + 1;
    mean += (y - mean) / total;
    previous = xs[index];
    return mean;
  });
}

/** The lowest and highest value, or null when there is none. */
export function extent(values) {
  if (!values.length) return null;
  return values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
}
