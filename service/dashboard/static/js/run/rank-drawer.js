// One rank's state, stack and log, beside the page.

import { button } from "../lib/actions.js";
import { get, path } from "../lib/api.js";
import { $, h, show } from "../lib/dom.js";
import { count, NONE, percent } from "../lib/format.js";
import { badge, empty, facts, since } from "../lib/parts.js";
import { view } from "../lib/view.js";
import { LogView } from "./log-view.js";

export class RankDrawer {
  #dialog = $("#rank-drawer");
  #runId;
  #log;
  #stack = null;
  #stackFor = null;

  constructor(runId) {
    this.#runId = runId;
    this.#log = new LogView(runId);
    $("#rank-log").append(this.#log.element);
    this.#dialog.onclose = () => view.set({ inspect: null });
    this.#dialog.onclick = ({ target }) => {
      if (target === this.#dialog) this.#dialog.close();
    };
  }

  /**
   * Show the rank that the address names, if any. `newest` is the event of the run's newest
   * report, and `capture` takes a dump, or is null when that is not possible now.
   */
  async show(ranks, newest, capture) {
    const rank = ranks.find((candidate) => candidate.rank === view.number("inspect"));
    if (!rank) return this.#dialog.open && this.#dialog.close();
    show($("#rank-title"), `Rank ${rank.rank}`, badge(rank.state));
    show($("#rank-facts"), facts(describe(rank)));
    show($("#rank-capture"), capture && button("Capture now", capture));
    if (this.#stack?.rank !== rank.rank) show($("#rank-stack"), h("p.loading", null, "Loading the stack…"));
    if (!this.#dialog.open) this.#dialog.showModal();
    await Promise.all([this.#loadStack(rank.rank, newest), this.#log.update({ rank: rank.rank })]);
    show($("#rank-stack"), stack(this.#stack, capture));
  }

  async #loadStack(rank, newest) {
    const wanted = `${rank} ${newest?.id}`;
    if (wanted === this.#stackFor) return;
    const absent = (problem) => (problem.status === 404 ? null : Promise.reject(problem));
    const found = newest && (await get(path`/v1/runs/${this.#runId}/ranks/${rank}/stack`).catch(absent));
    this.#stack = { rank, ...found };
    this.#stackFor = wanted;
  }
}

function describe(rank) {
  return [
    ["Stage", count(rank.stage)],
    ["Step", count(rank.step)],
    ["Phase", rank.phase ?? NONE],
    ["Time spent waiting", percent(rank.waiting_share)],
    ["Host", rank.host],
    ["Worker", rank.worker],
    ["Process", rank.pid ?? NONE],
    ["Last heard", since(rank.last_heartbeat)],
    ["Last progress", since(rank.last_progress)],
  ];
}

function stack({ report_id: id, created_at: time, stacks }, capture) {
  if (!stacks?.length) {
    return empty("No stack has been captured", capture ? "Capturing one does not disturb the run." : "The run's owner can capture one while it runs.");
  }
  const thread = (group) =>
    h("details.stack", { open: !group.idle && group === stacks[0] }, h("summary", null, group.thread ?? "Thread", group.idle && " (idle)"), group.frames.map(frame));
  return [
    h("p.muted", null, "Captured ", since(time), ", innermost frame first. ", h("a", { href: path`/reports/${id}` }, "All ranks")),
    stacks.map(thread),
  ];
}

function frame({ kind, function: name, file, line, source, device_wait: waitsForDevice }) {
  return h(
    `div.frame.${kind}`,
    null,
    h("span.function", null, name),
    " ",
    h("span.place", null, file.split(/-packages\/|\/lib\/python3\.\d+\//).at(-1), line ? `:${line}` : null),
    waitsForDevice && h("span.badge.warning.aside", null, "only waits for the device"),
    kind === "user" && source && h("span.line", null, source.trim()),
  );
}
