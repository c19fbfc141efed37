// What it cost: spend by day, by tenant and model, the budgets, and the versions of each release side by side.

import { Answer } from "./answer.js";
import { budgetBar, spendChart } from "./charts.js";
import { every, fill, html } from "./dom.js";
import { count, duration, total, unversioned } from "./format.js";
import { currentView } from "./header.js";
import { bind, state } from "./state.js";
import { TenantPages } from "./tenants.js";
import { empty, label, notice, pending } from "./widgets.js";

const DAY_MS = 86_400_000;
const PERIODS = ["7", "30", "90"];
const MAX_LINES = 200;
const PAUSE_MS = 3000;
const BACK_OFF = 10; // a report reads every row of its period, and an open page must not keep the database busy
const RECHECK_MS = 30_000;
const NO_LEDGER = 'The registry has no ledger. Give it one, as in Registry(ledger=Ledger("sqlite:///usage.db")).';
const NO_BILL = "Spend is shown to a user, or to a tenant's admin, whose Access has all_users=True.";

const seesAllUsers = ({ operator, all_users }) => operator || all_users;
const hasBill = (access) => seesAllUsers(access) || access.user != null;
const period = (given) => (PERIODS.includes(given) ? given : "30");

export class UsageView {
  constructor(find, api) {
    Object.assign(this, { find, api });
    const answer = (load) =>
      new Answer(api, { load, onChange: () => this.#draw(), pauseMs: PAUSE_MS, backOff: BACK_OFF });
    this.spend = answer(loadSpend);
    this.budgets = answer(async (api, of) => (await api.get("usage/budgets", { of })).items);
    this.versions = answer(async (api) => (await api.get("usage/versions")).items);
    this.tenants = new TenantPages(find("budget-tenants"), api);
    bind(find("days"), "days", api.signal, { toControl: period });
    every(RECHECK_MS, api.signal, () => this.refresh()); // other workers write to the ledger, and may not share the log
  }

  render() {
    const isShown = currentView() === "usage";
    const mayAsk = isShown && this.api.access.has_ledger && hasBill(this.api.access);
    this.spend.ask(mayAsk ? period(state.days) : null);
    this.budgets.ask(mayAsk ? this.tenants.render() : null);
    this.versions.ask(isShown ? "versions" : null);
    this.#draw();
  }

  refresh() {
    for (const answer of [this.spend, this.budgets, this.versions]) answer.refresh();
  }

  hear({ kind }) {
    if (kind === "run.completed" || kind === "run.failed") this.refresh();
  }

  #draw() {
    const { find, spend, budgets, versions } = this;
    const { access } = this.api;
    const missing = (answer, words = "There is no ledger.") => {
      if (!access.has_ledger) return empty(words);
      return hasBill(access) ? pending(answer) : empty(NO_BILL);
    };
    const noBudget = seesAllUsers(access) ? "No budget applies here." : "You have no budget of your own.";
    fill(find("by-day"), missing(spend, NO_LEDGER) || spendChart(spend.value.days));
    fill(find("by-model"), missing(spend) || spendTable(spend.value.lines));
    fill(
      find("budgets"),
      missing(budgets) || (budgets.value.length ? budgets.value.map(budgetBar) : empty(noBudget)),
    );
    fill(find("versions"), pending(versions) || versionTables(versions.value));
  }
}

async function loadSpend(api, length) {
  const dates = Array.from({ length }, (_, place) =>
    new Date(Date.now() - (length - 1 - place) * DAY_MS).toJSON().slice(0, 10),
  );
  const report = async (...by) => (await api.get("usage", { by, since: dates[0] })).items;
  const [byDay, lines] = await Promise.all([report("day"), report("tenant", "model")]);
  const days = dates.map(
    (day) => byDay.find((line) => line.day === day) ?? { day, known_cost: 0, unpriced: 0, requests: 0 },
  );
  return { days, lines: lines.sort((a, b) => b.known_cost - a.known_cost) };
}

/** The first `names` columns name a row, and the others are numbers. */
function table(title, headings, names, rows) {
  const cell = (value, place) => (place < names ? html("th", { scope: "row" }, value) : html("td", {}, value));
  const heading = (text, place) => html("th", { scope: "col", class: place < names ? null : "number" }, text);
  return html(
    "table",
    { class: "figures", "aria-label": title },
    html("thead", {}, html("tr", {}, headings.map(heading))),
    html(
      "tbody",
      {},
      rows.map((row) => html("tr", {}, row.map(cell))),
    ),
  );
}

function spendTable(lines) {
  if (!lines.length) return empty("Nothing was spent in this period.");
  const row = (line) => [
    line.tenant ?? "no tenant",
    line.model ?? "no model",
    count(line.requests),
    count(line.input_tokens + line.output_tokens),
    total(line.known_cost, !line.unpriced),
  ];
  const estimated = lines.reduce((sum, line) => sum + line.estimated, 0);
  return [
    table(
      "Spend by tenant and model",
      ["Tenant", "Model", "Requests", "Tokens", "Cost"],
      2,
      lines.slice(0, MAX_LINES).map(row),
    ),
    lines.length > MAX_LINES &&
      notice(`The ${MAX_LINES} largest of ${count(lines.length)}. Pick a tenant to see all of its own.`),
    estimated > 0 && html("p", { class: "hint" }, `Estimates among these requests: ${count(estimated)}.`),
  ];
}

function versionTables(versions) {
  if (!versions.length) return empty("No run in the event log was given a version by a release.");
  const row = ({ id, runs, canary_runs, failures, seconds, cost, cost_complete }) => [
    id.split("@")[1] + (canary_runs ? ` (${count(canary_runs)} as the canary)` : ""),
    count(runs),
    `${count(failures)} (${Math.round((100 * failures) / runs)}%)`,
    duration((1000 * seconds) / runs),
    total(cost / runs, cost_complete),
  ];
  return [...Map.groupBy(versions, ({ id }) => unversioned(id))].map(([name, own]) => [
    html("h3", { class: "release" }, label(name)),
    table(`Versions of ${name}`, ["Version", "Runs", "Failed", "Mean time", "Mean cost"], 1, own.map(row)),
  ]);
}
