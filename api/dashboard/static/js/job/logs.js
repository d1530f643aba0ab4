// What a job's trainers and controller printed.

import { h, patch } from "../core/dom.js";
import { clock, moment } from "../core/format.js";
import { jobLink, rememberFilters } from "../core/links.js";
import { mayReadLogs } from "../core/rights.js";
import { Tail } from "../core/tail.js";
import { icon } from "../parts/icons.js";
import { colourOf } from "../parts/panels.js";
import { loading, nothing } from "../parts/placeholders.js";
import { attempt } from "../parts/toasts.js";

const TERMINAL_COLOURS = /\x1b\[[\d;]*[A-Za-z]/g;

export function logsTab({ id, query, refreshNow }) {
  const lines = h("div.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log" });
  const tools = h("div.tools");
  const rank = h("input", { type: "number", min: 0, max: 2 ** 31 - 1, placeholder: "All", value: query.get("rank") });
  let tail;

  const isAtTheEnd = () => lines.scrollHeight - lines.scrollTop - lines.clientHeight < 24;
  const hasSelection = () => !getSelection().isCollapsed && lines.contains(getSelection().anchorNode);
  // Nothing is added while someone reads further up, or copies.
  const isFollowing = () => isAtTheEnd() && !hasSelection();

  function start() {
    const chosen = rank.value && rank.validity.valid ? rank.valueAsNumber : null;
    tail = new Tail(`/v1/jobs/${id}/logs`, { rank: chosen }, 300);
    patch(lines, loading());
    showTools();
  }

  function follow() {
    getSelection().removeAllRanges();
    lines.scrollTop = lines.scrollHeight;
    refreshNow();
  }

  async function readOlder() {
    await tail.readOlder();
    const fromTheEnd = lines.scrollHeight - lines.scrollTop;
    render();
    lines.scrollTop = lines.scrollHeight - fromTheEnd - lines.clientHeight / 2;
  }

  function showTools() {
    const older = tail.hasOlder ? { onclick: () => attempt(readOlder) } : { "aria-disabled": "true" };
    patch(
      tools,
      h("span.muted", isFollowing() ? "Following" : "Paused"),
      h("button.button", older, "Load older lines"),
      h("button.button", { onclick: follow }, icon("save"), "Go to the end"),
    );
  }

  function render() {
    if (!tail.isLoaded) return;
    patch(lines, tail.records.length ? tail.records.map(line) : nothing("Nothing has been printed yet"));
  }

  async function refresh(job) {
    if (!mayReadLogs(job)) return patch(lines, nothing(`Only ${job.owner} and admins may read this log`));
    const read = tail;
    if (isFollowing() && (await read.readNewer()) && read === tail) {
      const wasFollowing = isFollowing();
      render();
      if (wasFollowing) lines.scrollTop = lines.scrollHeight;
    }
    showTools();
  }

  rank.addEventListener("input", () => {
    rememberFilters(jobLink(id, "logs"), { rank: rank.value });
    start();
    refreshNow();
  });
  lines.addEventListener("scroll", showTools);
  start();
  return { element: h("section.card.flush", h("header", h("label.inline", "Rank", rank), tools), lines), refresh };
}

function line({ key, time, rank, text }) {
  return h(
    "div.entry",
    { key },
    h("time", { title: moment(time) }, clock(time)),
    rank === null
      ? h("span.source", "controller")
      : h("span.source", { style: `--colour: ${colourOf(rank)}` }, `rank ${rank}`),
    h("span.text", text.replace(TERMINAL_COLOURS, "")),
  );
}
