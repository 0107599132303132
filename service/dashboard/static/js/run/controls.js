// Pause, resume, cancel, dump and clone.

import { ask, button, toast } from "../lib/actions.js";
import { getAll, mayChange, mayControl, path, query, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";

/** `onChange` follows each change. `dump` takes a dump, or is null when that is not possible now. */
export function controls(run, { onChange, dump }) {
  const allowed = (...states) => mayControl(run.owner) && states.includes(run.state);

  async function change(action, message) {
    await send("POST", path`/v1/runs/${run.id}/${action}`);
    toast(message);
    onChange();
  }

  async function cancel() {
    const body = h("p", null, `${run.name} ends at once, and loses the steps since its last checkpoint. Pause saves them first.`);
    if (await ask({ title: "Cancel this run?", body, yes: "Cancel run", no: "Keep it", grave: true })) {
      await change("cancel", "The run is being cancelled.");
    }
  }

  return [
    dump && button("Dump stacks", dump),
    mayChange && button("Clone", () => clone(run)),
    allowed("queued", "starting", "running", "stalled") &&
      button("Pause", () => change("pause", "The run saves, then frees its slots.")),
    allowed("paused", "failed", "cancelled") && button("Resume", () => change("resume", "The run is queued again."), "primary"),
    allowed("queued", "starting", "running", "stalled", "stopping", "paused") && button("Cancel", cancel, "risky"),
  ];
}

/** Ask for a name and a starting point, which is `step` at first, and open the new run. */
export async function clone(run, step = null) {
  const checkpoints = await getAll(path`/v1/runs/${run.id}/checkpoints`);
  const option = (saved) => h("option", { value: saved.step, selected: saved.step === step }, `The checkpoint of step ${count(saved.step)}`);
  const body = [
    h("label.field", null, "Name", h("input", { name: "name", value: `${run.name}-copy`, required: true })),
    h("label.field", null, "Start from", h("select", { name: "step" }, h("option", { value: "" }, "Where this run started"), checkpoints.reverse().map(option))),
    h("p.muted", null, "To change other settings, ", h("a", { href: `/new${query({ clone: run.id })}` }, "edit the spec first"), "."),
  ];
  const answer = await ask({ title: "Clone this run", body, yes: "Submit clone" });
  if (!answer) return;
  const request = { overrides: { name: answer.name }, step: answer.step ? Number(answer.step) : null };
  const made = await send("POST", path`/v1/runs/${run.id}/clone`, request);
  location.assign(path`/runs/${made.id}`);
}
