// Asks which of a job's models to download, as one tar file.

import { get, getAll, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { whole } from "../core/format.js";
import { ask } from "../parts/dialogs.js";

const option = (value, label, selected) => h("option", { value, selected }, label);

export async function askToDownload(job, offered) {
  const path = `/v1/jobs/${job.id}`;
  const [checkpoints, spec] = await Promise.all([getAll(`${path}/checkpoints`), get(`${path}/spec`)]);
  if (!checkpoints.length && job.state !== "succeeded") throw new Error(`Job ${job.name} has no checkpoint yet.`);
  const steps = checkpoints.toReversed().map(({ step }) => option(step, `Step ${whole(step)}`, step === offered));
  const isBestSaved = checkpoints.some(({ step }) => step === job.best_step);
  const best = isBestSaved && option(job.best_step, `The best: step ${whole(job.best_step)}`);
  const step = h("select", steps.length ? [...steps, best] : option("", "The last step"));
  const dtype = h("select", option("", "As trained"), ["bf16", "fp16", "fp32"].map((name) => option(name, name)));
  const part = h("select", option("false", "The merged model"), option("true", "The adapter alone"));
  const contents = spec.model.lora && h("label", "Contents", part);

  async function action() {
    const query = { step: step.value, dtype: dtype.value };
    await get(`${path}/model`, query); // a browser would hide the reason for a refusal
    h("a", { href: withQuery(`${path}/archive`, { ...query, adapter: part.value }), download: true }).click();
  }

  ask({
    title: `Download ${job.name}`,
    text: "It comes as a tar file of a folder that transformers or PEFT loads.",
    fields: h("div.fields", h("label", "Checkpoint", step), h("label", "Precision", dtype), contents),
    confirm: "Download it",
    dismiss: "Not now",
    action,
  });
}
