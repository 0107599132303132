// A run's events so far, and what the rest of the page takes from them.

import { getAll, path } from "../lib/api.js";
import { secondsSince } from "../lib/clock.js";
import { count } from "../lib/format.js";

const SPIKES_SHOWN_FOR = 86400;

export class Events {
  all = [];
  #address;

  constructor(runId) {
    this.#address = path`/v1/runs/${runId}/events`;
  }

  /** Fetch those that are new, and say whether there were any. */
  async update() {
    const fresh = await getAll(this.#address, { after: this.all.at(-1)?.id });
    this.all = this.all.concat(fresh);
    return fresh.length > 0;
  }

  get lastHang() {
    return this.all.findLast((event) => event.kind.startsWith("hang_"));
  }

  /** Of one attempt, without hangs and changes of state, which have a `cause` and their own notice. */
  warnings(attempt) {
    const isOver = (event) => event.kind === "loss_spike" && secondsSince(event.time) > SPIKES_SHOWN_FOR;
    return this.all.filter((event) => event.attempt === attempt && event.level !== "info" && !event.data.cause && !isOver(event));
  }

  /** The newest event of each report, newest first. */
  get reports() {
    const own = this.all.filter((event) => event.kind.startsWith("hang_") || event.kind === "dump");
    return [...new Map(own.map((event) => [event.data.report_id, event])).values()].reverse();
  }

  /** For the charts. */
  get marks() {
    const mark = (kind, what) => (event) => ({ kind, step: event.step, label: `${what} at step ${count(event.step)}` });
    const isRestart = (event) => event.kind === "starting" && event.attempt > 1;
    // An attempt that loads a checkpoint begins there, not where the one before it ended.
    const starts = new Map(this.all.filter((e) => isRestart(e) || e.kind === "resumed").map((e) => [e.attempt, e]));
    const hangs = this.reports.filter((event) => ["hang_suspected", "hang_confirmed"].includes(event.kind));
    return [
      ...this.all.filter((event) => event.kind === "checkpoint").map(mark("checkpoint", "Checkpoint")),
      ...[...starts.values()].filter((event) => event.attempt > 1).map(mark("restart", "Restart")),
      ...hangs.map(mark("hang", "Hang")),
    ].filter(({ step }) => step != null);
  }
}
