// A job's checkpoints, newest first.

import { forkLink } from "../operations/buttons.js";
import { askToDownload } from "../operations/download.js";
import { askToRollBack } from "../operations/rollback.js";
import { getAll, post } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { moment, whole } from "../core/format.js";
import { maySteer, maySubmit } from "../core/rights.js";
import { badge, pageOf, table } from "../parts/panels.js";
import { loading, nothing } from "../parts/placeholders.js";
import { attempt } from "../parts/toasts.js";

const HEADINGS = ["Step", "Saved", "Kept", "Actions#"];
const PAGE_SIZE = 25;
const STALE_MS = 30_000; // listing them reads the output, which may be on a store

export function checkpointsTab({ id, story, refreshNow }) {
  const element = h("section.card.flush", { "aria-label": "Checkpoints" }, loading());
  let [checkpoints, readFor, pageNumber] = [[], null, 0];

  function row(job, { step, time, pinned, generation, abandoned }) {
    const named = (deed) => ({ "aria-label": `${deed} ${abandoned ? "abandoned " : ""}step ${step}` });
    const pinning = pinned ? "Unpin" : "Pin";
    const path = `/v1/jobs/${id}/checkpoints/${step}/${pinned ? `unpin?generation=${generation}` : "pin"}`;
    const href = forkLink(job, step, abandoned ? generation : undefined);
    const button = (deed, label, act) =>
      h("button.button.small", { ...named(deed), onclick: () => attempt(act) }, label);
    const rollBack = () => askToRollBack(job, refreshNow, { latest: step });
    const actions = [
      maySteer(job) && button(pinning, pinning, () => post(path).then(refreshNow)),
      job.hasModel && maySteer(job) && !abandoned && button("Roll back to", "Roll back", rollBack),
      job.hasModel && maySteer(job) && !abandoned && button("Download", "Download", () => askToDownload(job, step)),
      job.hasModel && maySubmit() && h("a.button.small", { ...named("Fork from"), href }, "Fork"),
    ];
    const kept = [pinned && badge("info", "pin", "Pinned"), abandoned && badge("warn", "back", "Abandoned")];
    const cells = [whole(step), moment(time), kept, h("div.actions", actions)];
    return h("tr", { key: `${step} ${generation}` }, cells.map((cell) => h("td", cell)));
  }

  function render(job, number = pageNumber) {
    pageNumber = number;
    const [page, pager] = pageOf(checkpoints, number, PAGE_SIZE, "checkpoints", (next) => render(job, next));
    const rows = page.map((checkpoint) => row(job, checkpoint));
    patch(element, rows.length ? table(HEADINGS, rows) : nothing("No checkpoints yet"), pager);
  }

  async function refresh(job) {
    const wanted = JSON.stringify([job.checkpoint, job.state, story.events.length, Math.floor(Date.now() / STALE_MS)]);
    if (wanted !== readFor) checkpoints = (await getAll(`/v1/jobs/${id}/checkpoints`)).toReversed();
    readFor = wanted;
    render(job);
  }

  return { element, refresh };
}
