// A plan's layouts, and the memory and time of the one that is chosen.

import { h } from "../core/dom.js";
import { compact, layoutName, percent, UNKNOWN, whole, words } from "../core/format.js";
import { card, colourOf, stackedBar, swatch, table } from "../parts/panels.js";
import { notice } from "../parts/placeholders.js";

const SETTINGS = ["Layout", "ZeRO", "Schedule", "Recompute", "Micro-batch#"];
const FIGURES = ["Memory#", "Step#", "Tokens/s#", "MFU#", "Days#", "Cost#"];
const gigabytes = (size) => `${size < 1e10 ? Number((size / 1e9).toPrecision(3)) : (size / 1e9).toFixed(1)} GB`;
const seconds = (time) => `${Number(time.toPrecision(3))} s`;
const PART_NAMES = {
  tp: "Tensor parallelism",
  cp: "Context parallelism",
  ep: "Expert parallelism",
  pp: "Sends between stages",
  dp: "Data parallelism",
  bubble: "Pipeline bubble",
};

function protectionNotice({ summary, next_level: next, next_level_host_bytes: bytes }) {
  const more = next ? ` With ${Math.ceil(bytes / 1e9)} GB of host memory on a node, ${next}.` : "";
  return h("p.muted", `With the first layout, ${summary}.${more}`);
}

export function reportCards(report, chosen, choose) {
  const { parameters, cluster, precision, layouts, why, notes, changes, protection, tokens, price } = report;
  const budget = tokens ? `, ${whole(tokens)} tokens at $${price} a device-hour` : "";
  const about = h("p.muted", `${compact(parameters)} parameters in ${precision}, on ${cluster}${budget}.`);
  const lead = h("p", "Everstep could run it after any one of these:");
  const remedies = [lead, changes.map((change) => notice("info", change))];
  const tone = layouts[0]?.runs_in_everstep ? "good" : layouts.length ? "warn" : "bad";
  const verdict = [notice(tone, why), notes.map((note) => notice("warn", note)), protection && protectionNotice(protection)];
  const rows = layouts.map((layout, index) => row(layout, index === chosen, () => choose(index)));
  const shown = layouts[chosen];
  return [
    card("Layouts", null, about, verdict, changes.length > 0 && remedies, shown && table([...SETTINGS, ...FIGURES], rows)),
    shown && h("div.columns", details(shown)),
  ];
}

function details(layout) {
  return [parts("Memory", layout, layout.memory_parts, gigabytes), parts("Step", layout, layout.step_parts, seconds)];
}

function row(layout, isChosen, onclick) {
  const isHybrid = layout.zero > 0 && layout.shard_size < layout.dp * layout.cp;
  const figures = [
    whole(layout.micro_batch_size),
    gigabytes(layout.memory_bytes),
    seconds(layout.step_seconds),
    whole(layout.tokens_per_second),
    percent(layout.mfu),
    layout.days === null ? UNKNOWN : layout.days.toFixed(2),
    layout.dollars === null ? UNKNOWN : `$${whole(layout.dollars)}`,
  ];
  const state = { class: isChosen && "primary", "aria-pressed": String(isChosen), onclick };
  return h(
    "tr",
    h("th", { scope: "row" }, h("button.button.small", state, layoutName(layout))),
    h("td", isHybrid ? `${layout.zero}, in groups of ${layout.shard_size}` : String(layout.zero)),
    h("td", layout.pp > 1 ? layout.schedule : UNKNOWN),
    h("td", layout.recompute),
    figures.map((text) => h("td.number", text)),
  );
}

function parts(title, layout, amounts, format) {
  const all = Object.entries(amounts).map(([name, amount], index) => ({
    label: PART_NAMES[name] ?? words(name),
    colour: colourOf(index),
    amount,
  }));
  const line = ({ label, colour, amount }) =>
    amount > 0 && h("tr", h("th", { scope: "row" }, swatch(colour), label), h("td.number", format(amount)));
  const about = h("span.muted", `${layoutName(layout)}, ZeRO ${layout.zero}`);
  return card(title, about, stackedBar(all), h("div.tight", table(["Part", "On a device#"], all.map(line))));
}
