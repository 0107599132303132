// The run page's tabs. They are links, so each can also be opened on its own.

import { view } from "../lib/view.js";

const links = [...document.querySelectorAll(".tabs a")];

export function currentTab() {
  return (links.find((link) => link.dataset.tab === view.get("tab")) ?? links[0]).dataset.tab;
}

export function setUpTabs(onChange) {
  function select() {
    for (const link of links) {
      const isCurrent = link.dataset.tab === currentTab();
      link.ariaCurrent = isCurrent ? "page" : null;
      document.getElementById(`tab-${link.dataset.tab}`).hidden = !isCurrent;
    }
    onChange();
  }
  for (const link of links) {
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      view.push({ tab: link === links[0] ? null : link.dataset.tab });
      select();
    };
  }
  addEventListener("popstate", select);
  select();
}
