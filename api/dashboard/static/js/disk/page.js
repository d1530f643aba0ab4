// What fills the service's storage. Measuring it is costly, so the page does that only when it is opened or asked.

import { getSlowly } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { bytes, words } from "../core/format.js";
import { jobLink } from "../core/links.js";
import { setTitle } from "../frame.js";
import { pager, table } from "../parts/panels.js";
import { live, nothing } from "../parts/placeholders.js";
import { attempt } from "../parts/toasts.js";
import { askToClean, deleteButton } from "./removing.js";

const PAGE_SIZE = 50;
const SIZES = ["checkpoint_bytes", "abandoned_bytes", "export_bytes", "log_bytes", "other_bytes"];

export function diskPage({ signal }) {
  const [summary, jobs] = [h("div"), h("div")];
  const cursors = [];
  let isMeasured = false;

  function measure(turn) {
    turn?.();
    isMeasured = false;
    refreshNow();
  }

  async function refresh() {
    if (isMeasured) return void (await getSlowly("/readyz"));
    isMeasured = true;
    try {
      const query = { cursor: cursors.at(-1), limit: PAGE_SIZE };
      show(...(await Promise.all([getSlowly("/v1/disk"), getSlowly("/v1/disk/jobs", query)])));
    } catch (error) {
      isMeasured = false;
      throw error;
    }
  }

  function show(disk, page) {
    const newer = cursors.length > 0 && (() => measure(() => cursors.pop()));
    const older = page.next && (() => cursors.includes(page.next) || measure(() => cursors.push(page.next)));
    const headings = ["Job", "Owner", "State", "Checkpoints#", "Abandoned#", "Export#", "Logs#", "Other#", ""];
    const rows = page.items.map((job) => jobRow(job, () => measure()));
    patch(summary, table(["What", "Size#", "Limit#"], summaryRows(disk)));
    patch(
      jobs,
      rows.length ? table(headings, rows) : nothing("No job has stored anything"),
      pager(`Page ${cursors.length + 1}`, newer, older),
    );
  }

  const actions = h(
    "div.actions",
    h("button.button", { onclick: () => measure() }, "Measure again"),
    h("button.button.primary", { onclick: () => attempt(() => askToClean(() => measure())) }, "Clean up"),
  );
  const section = (name, body) => h("section.card.flush", { "aria-label": name }, h("header", h("h2", name)), body);
  const content = [h("div.heading", h("h1", "Disk"), actions), section("Storage", summary), section("Jobs", jobs)];
  const { element, refreshNow } = live(signal, refresh, content);
  setTitle("Disk");
  return { element };
}

function summaryRows({ volumes, uploads, caches, database_bytes }) {
  const rows = [
    ...volumes.map((one) => [`The disk of ${one.location}`, one.total_bytes - one.free_bytes, one.total_bytes]),
    ...uploads.map((one) => [`Uploads of ${one.user}`, one.size_bytes, one.quota_bytes]),
    ...Object.entries(caches).map(([part, size]) => [`Cache: ${part}`, size]),
    ...(database_bytes === null ? [] : [["Database", database_bytes]]),
  ];
  const row = ([what, size, limit]) =>
    h("tr", { key: what }, h("td.prose", what), h("td.number", bytes(size)), h("td.number.muted", bytes(limit)));
  return rows.map(row);
}

function jobRow(usage, changed) {
  const { job: id, name, state } = usage;
  return h(
    "tr",
    { key: id },
    h(
      "td.prose",
      { title: usage.output },
      state === "deleted" ? name : h("a", { href: jobLink(id) }, name),
      usage.problem && h("p.muted", usage.problem),
    ),
    h("td", usage.owner),
    h("td", words(state)),
    SIZES.map((size) => h("td.number", bytes(usage[size]))),
    h("td", h("div.actions", deleteButton({ id, name, state }, changed, { isCompact: true }))),
  );
}
