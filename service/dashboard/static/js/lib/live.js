// Keeping a page current. Polling holds no state on the server, so a restart there costs nothing.

import { Problem } from "./api.js";
import { $, show } from "./dom.js";

const SLOWEST = 10_000;
const failures = new Map();

/**
 * Run `refresh` now and again and again, never twice at once, and not while the tab is hidden.
 * A slow answer lengthens the pause. Returns a function that asks for a refresh at once.
 */
export function live(refresh, interval = 2000) {
  let timer;
  let running = false;
  let askedAgain = false;

  async function run() {
    clearTimeout(timer);
    askedAgain = running;
    if (running) return;
    running = true;
    const started = performance.now();
    const succeeded = await attempt(refresh);
    const pause = succeeded ? Math.max(interval, 4 * (performance.now() - started)) : 2000;
    running = false;
    timer = setTimeout(runIfVisible, askedAgain ? 0 : Math.min(pause, SLOWEST));
  }

  const runIfVisible = () => document.hidden || run();
  document.addEventListener("visibilitychange", runIfVisible);
  timer = setTimeout(run);
  return run;
}

async function attempt(refresh) {
  try {
    await refresh();
    failures.delete(refresh);
  } catch (error) {
    if (!(error instanceof Problem)) reportError(error);
    failures.set(refresh, error);
  }
  const [first] = failures.values();
  show($("#connection"), first && explain(first));
  return !failures.has(refresh);
}

function explain(error) {
  if (error.status === 0) {
    return "The server does not answer. Runs keep training, and this page catches up when it is back.";
  }
  return `This page could not be updated: ${error.message}`;
}

/** Call `action` once the calls have paused, as when someone stops typing. */
export function debounce(action, pause = 250) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, pause);
  };
}
