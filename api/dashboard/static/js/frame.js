// What is around every page: the sections, the account, and whether the service answers.

import { connection, post } from "./core/api.js";
import { h, patch } from "./core/dom.js";
import * as drafts from "./core/drafts.js";
import { clock } from "./core/format.js";
import { maySubmit, me } from "./core/rights.js";
import { icon, iconButton } from "./parts/icons.js";
import { toast } from "./parts/toasts.js";

const byId = (id) => document.getElementById(id);
let awaySince = null;

export function setTitle(title) {
  document.title = `${title} · Everstep`;
}

export function showSection(current) {
  const link = (name, label) =>
    h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, icon(name), label);
  const forUsers = maySubmit() && [link("disk", "Disk"), link("plan", "Plan"), link("submit", "Submit")];
  patch(byId("sections"), link("jobs", "Jobs"), link("cluster", "Cluster"), forUsers);
}

export function showFrame() {
  const isDark = document.documentElement.dataset.theme === "dark";
  const toggleTheme = () => dispatchEvent(new Event("themetoggle"));
  patch(
    byId("account"),
    h("span.pulse", { class: awaySince && "away" }, awaySince ? "Offline" : "Live"),
    me.name && h("span.who", me.name, me.name !== me.role && h("span.tag", me.role)),
    iconButton(isDark ? "sun" : "moon", `Switch to the ${isDark ? "light" : "dark"} theme`, toggleTheme),
    iconButton("leave", "Log out", logOut),
  );
  const outage = awaySince && `The service has not answered since ${clock(awaySince)}. This page will keep trying.`;
  patch(byId("outage"), outage && h("p", icon("alert"), outage));
}

async function logOut() {
  try {
    await post("/v1/logout");
    drafts.dropAll();
    location.assign("/login");
  } catch (error) {
    toast(error.message, "bad");
  }
}

function noteAway(since) {
  if (Boolean(since) === Boolean(awaySince)) return;
  awaySince = since;
  showFrame();
}

connection.addEventListener("answer", () => noteAway(null));
connection.addEventListener("silence", () => noteAway(Date.now() / 1000));
connection.addEventListener("stranger", () => location.replace(`/login${location.hash}`));
addEventListener("themechange", showFrame);
byId("skip").addEventListener("click", (event) => {
  event.preventDefault(); // the fragment belongs to the routes
  byId("main").focus();
});
