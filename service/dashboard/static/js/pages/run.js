// One run. The header is always current; the rest is fetched only for the tab in view.

import { Board } from "../charts/board.js";
import { toast } from "../lib/actions.js";
import { get, getAll, mayControl, path, send } from "../lib/api.js";
import { $, h, show } from "../lib/dom.js";
import { debounce, live } from "../lib/live.js";
import { bind, view } from "../lib/view.js";
import { toYaml } from "../lib/yaml.js";
import { controls } from "../run/controls.js";
import { Events } from "../run/events.js";
import { showHeader, showNotice } from "../run/header.js";
import { showAttempts, showCheckpoints, showEvents, showGoodput, showReports } from "../run/history.js";
import { LogView } from "../run/log-view.js";
import { RankDrawer } from "../run/rank-drawer.js";
import { asKnownNow, RankGrid } from "../run/rank-grid.js";
import { currentTab, setUpTabs } from "../run/tabs.js";

const id = $("#run").dataset.id;
const board = new Board();
const events = new Events(id);
const log = new LogView(id);
const drawer = new RankDrawer(id);
const grid = new RankGrid((rank) => {
  view.set({ inspect: rank });
  refreshTab();
});

let run = null;
let culprits = new Set();
let awaitedDump = null;

const TABS = {
  async overview() {
    const ranks = (await getAll(path`/v1/runs/${id}/ranks`)).map(asKnownNow);
    grid.show(ranks, run.state === "stalled" ? culprits : new Set());
    await drawer.show(ranks, events.reports[0], mayDump() ? dump : null);
  },
  logs: () => log.update({ rank: view.number("rank"), search: view.get("search") }),
  async events() {
    showGoodput(run);
    showEvents(events);
    await showAttempts(run);
  },
  reports: () => showReports(events),
  checkpoints: () => showCheckpoints(run),
  spec: () => show($("#spec"), toYaml(run.spec)),
};

const refreshRun = live(async () => {
  const isFirst = run === null;
  run = await get(path`/v1/runs/${id}`);
  showHeader(run);
  show($("#controls"), controls(run, { onChange: refreshRun, dump: mayDump() ? dump : null }));
  board.setRuns([run]);
  if (isFirst) refreshTab();
  if (await events.update()) await takeInEvents();
  showNotice(run, events.lastHang);
});
const refreshTab = live(() => run && TABS[currentTab()]());

$("#log").append(log.element);
bind($("#log-search"), debounce(refreshTab));
bind($("#log-rank"), debounce(refreshTab));
setUpTabs(refreshTab);

async function takeInEvents() {
  board.setMarks(events.marks);
  show($("#report-count"), events.reports.length || null);
  if (events.reports.some((event) => event.data.report_id === awaitedDump)) {
    toast(["The stacks are captured. ", h("a", { href: path`/reports/${awaitedDump}` }, "Open the dump")]);
    awaitedDump = null;
  }
  if (events.lastHang && !run.finished_at) {
    const report = await get(path`/v1/reports/${events.lastHang.data.report_id}`);
    const isPresent = report.attempt === run.attempt && report.status !== "recovered";
    culprits = new Set(isPresent ? report.culprits.map((party) => party.rank) : []);
  }
  refreshTab();
}

function mayDump() {
  return mayControl(run.owner) && ["running", "stalled"].includes(run.state);
}

async function dump() {
  awaitedDump = (await send("POST", path`/v1/runs/${id}/dump`)).report_id;
  toast("Capturing every rank's stacks. That takes a few seconds.");
}
