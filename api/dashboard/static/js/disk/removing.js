// Cleaning up, and deleting a job.

import { post, remove, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count } from "../core/format.js";
import { isAdmin } from "../core/rights.js";
import { ask } from "../parts/dialogs.js";
import { icon, iconButton } from "../parts/icons.js";
import { toast } from "../parts/toasts.js";

const DELETABLE = ["succeeded", "failed", "cancelled", "deleted"];
const AGES = {
  log_days: "Also logs older than (days)",
  export_days: "Also exports older than (days)",
  cache_days: "Also caches unused for (days)",
};

const freed = ({ removed }) => bytes(removed.reduce((sum, one) => sum + one.size_bytes, 0));

function report(cleaning, done) {
  toast(`${done} ${freed(cleaning)} was freed.`);
  for (const problem of cleaning.problems.slice(0, 3)) toast(problem, "warn");
}

/** Shows a dry run first, and again whenever a number of days is changed. */
export async function askToClean(changed) {
  const preview = h("p", { role: "status" });
  const inputs = Object.keys(isAdmin() ? AGES : {}).map((name) =>
    h("input", { name, type: "number", min: 0, step: "any", placeholder: "Keep all", onchange: showPreview }),
  );
  const ages = () => Object.fromEntries(inputs.filter((one) => one.value).map((one) => [one.name, one.valueAsNumber]));
  const clean = (dry_run) => post("/v1/disk/clean", { body: JSON.stringify({ dry_run, ...ages() }) });
  let newest = 0;

  async function showPreview() {
    const number = ++newest;
    preview.textContent = "Measuring…";
    const text = await clean(true).then(inWords, (error) => error.message);
    if (number === newest) preview.textContent = text;
  }

  ask({
    title: "Clean up?",
    text: isAdmin()
      ? "It removes abandoned checkpoints, unfinished saves, and uploads that no run needs."
      : "It removes those of your uploads that no run needs.",
    fields: [h("div.fields", inputs.map((input) => h("label", AGES[input.name], input))), preview],
    confirm: "Remove them",
    dismiss: "Keep them",
    isHarmful: true,
    action: async () => {
      report(await clean(false), "Cleaned up.");
      changed();
    },
  });
  await showPreview();
}

function inWords(cleaning) {
  const kinds = Object.entries(Object.groupBy(cleaning.removed, (one) => one.kind));
  const parts = kinds.map(([kind, removed]) => count(removed.length, kind));
  return parts.length ? `${freed(cleaning)} would be freed: ${parts.join(", ")}.` : "There is nothing to remove.";
}

export function deleteButton(job, deleted, { isCompact = false } = {}) {
  if (!isAdmin() || !DELETABLE.includes(job.state)) return null;
  const onclick = () => askToDelete(job, deleted);
  return isCompact
    ? iconButton("bin", `Delete ${job.name}`, onclick)
    : h("button.button", { onclick }, icon("bin"), "Delete");
}

function askToDelete(job, deleted) {
  const withOutput = h("input", { type: "checkbox" });
  ask({
    title: `Delete ${job.name}?`,
    text: "Its curves, events and log leave the service for good. Its output stays, unless you choose otherwise.",
    fields: h("label", withOutput, " Also delete its output, with its checkpoints and its model"),
    confirm: "Delete the job",
    dismiss: "Keep it",
    isHarmful: true,
    action: async () => {
      const cleaning = await remove(withQuery(`/v1/jobs/${job.id}`, { output: withOutput.checked }));
      report(cleaning, `Job ${job.name} is deleted.`);
      deleted();
    },
  });
}
