// The box to try an agent or a graph. Its draft and its result stay when the tenant or the user changes.

import { Answer } from "./answer.js";
import { Call } from "./call.js";
import { fill, html, say } from "./dom.js";
import { unversioned } from "./format.js";
import { questionsOf } from "./pause.js";
import { go, link, state } from "./state.js";
import { code, problem, prose } from "./widgets.js";

const MAX_TARGETS = 2000;
const ENDINGS = {
  refused: "The call was refused, so nothing more runs.",
  "cut off":
    "The connection ended before the answer. The run may have done some of its work: see the list before you run it again.",
};

export class TryBox {
  #call = null;
  #sent = null; // the draft that the call began with
  #offered = "";

  constructor(find, api, { onStatus }) {
    Object.assign(this, { find, api, onStatus });
    this.targets = new Answer(api, { load: loadTargets, onChange: () => this.#offer(), pauseMs: 1000 });
    find("try").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#isSpent()) this.#start();
    });
    find("try").addEventListener("input", () => this.#showButton());
    find("input").addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) find("try").requestSubmit();
    });
    find("cancel").addEventListener("click", () => this.#call.cancel());
    find("again").addEventListener("click", (event) => event.detail > 1 || this.#start());
    this.#offer();
  }

  /** Whether a call is under way whose run the server has not named yet. */
  get awaitsItsRun() {
    return this.#call?.status === "running" && !this.#call.runId;
  }

  render() {
    this.targets.ask(this.api.access.can_invoke ? "agents and graphs" : null);
    fill(
      this.find("try-as"),
      this.#lacksTenant() ? "Pick a tenant in the menu at the top to run it." : `Runs ${this.#whom(this.api.picked)}.`,
    );
    if (!this.#lacksTenant()) this.find("needs-tenant").hidden = true;
    this.#showButton();
    this.#showLink();
  }

  refresh() {
    this.targets.refresh();
  }

  hear({ kind }) {
    if (/^registry\.component_(registered|replaced|removed)$/.test(kind)) this.refresh();
  }

  #lacksTenant() {
    const { access, picked } = this.api;
    return access.operator && access.has_tenants && !picked.tenant;
  }

  #whom(scope) {
    const { tenant, user } = this.api.access.operator ? scope : this.api.access;
    const who = user ? `as ${user}` : "with no user";
    return tenant ? `for ${tenant}, ${who}` : who;
  }

  /** The menu keeps what it has while another tenant's is loading, so that nothing moves under the pointer. */
  #offer() {
    const { find } = this;
    const { value: ids, error } = this.targets;
    if (ids && ids.join() !== this.#offered) {
      const picked = find("target").value;
      fill(
        find("target"),
        ids.map((id) => new Option(id, id, false, id === picked)),
      );
      this.#offered = ids.join();
    }
    let hint = ids?.length === 0 && "There is no agent or graph here to try.";
    if (error) hint = problem(error.message, this.targets.refresh);
    if (!this.api.access.can_invoke) hint = "Your access does not allow invoking.";
    fill(find("try-hint"), hint).hidden = !hint;
    find("draft").hidden = !this.api.access.can_invoke;
    this.#showButton();
  }

  #draft() {
    const { find } = this;
    return JSON.stringify([
      this.api.picked,
      find("target").value,
      find("thread").value,
      find("input").value,
      find("as-json").checked,
    ]);
  }

  /** Run sends a draft once, however soon its answer comes. Sending the same again takes another button. */
  #isSpent() {
    const call = this.#call;
    if (call?.status === "running") return true;
    const mayHaveRun = call && (call.runId || call.status !== "failed");
    return Boolean(mayHaveRun) && this.#draft() === this.#sent;
  }

  #showButton() {
    this.find("run").ariaDisabled = this.#isSpent(); // and not `disabled`, which would take the focus away
    this.find("again").hidden = this.#call?.status === "running" || !this.#isSpent();
  }

  #body() {
    const text = this.find("input").value;
    const isJson = this.find("as-json").checked;
    if (isJson) JSON.parse(text);
    const thread = this.find("thread").value.trim();
    return `{"input": ${isJson ? text : JSON.stringify(text)}${thread && `, "thread_id": ${JSON.stringify(thread)}`}}`;
  }

  #start() {
    const { find } = this;
    const id = find("target").value;
    find("needs-tenant").hidden = !this.#lacksTenant();
    if (this.#lacksTenant()) return document.getElementById("tenant").focus();
    let body;
    try {
      body = this.#body();
    } catch (error) {
      return fill(find("bad-input"), problem(`The input is not JSON. ${error.message}`));
    }
    fill(find("bad-input"), !id && problem("There is no agent or graph to run yet."));
    if (!id) return;
    this.#sent = this.#draft();
    this.#send({ id, scope: this.api.picked, body });
  }

  #send(request) {
    let isNamed = false;
    const onChange = () => {
      const { runId } = this.#call;
      const isInView = JSON.stringify(request.scope) === JSON.stringify(this.api.picked);
      if (runId && !isNamed && isInView && state.run !== runId) go({ run: runId, span: "" });
      if (!isNamed) this.onStatus();
      isNamed = Boolean(runId);
      this.#showCall();
    };
    this.#call = new Call(this.api, { ...request, onChange });
    onChange();
  }

  #showCall() {
    const { find } = this;
    const call = this.#call;
    const hadFocus = find("call").contains(document.activeElement);
    find("call").hidden = false;
    find("call").dataset.status = call.status;
    find("cancel").hidden = call.status !== "running";
    say(
      find("call-status"),
      call.status === "running" ? "Running…" : call.status[0].toUpperCase() + call.status.slice(1),
    );
    fill(find("call-as"), `${call.id} ${this.#whom(call.scope)}`);
    fill(find("result"), this.#result(call)).ariaBusy = call.status === "running";
    this.#showButton();
    this.#showLink();
    const hasLostFocus = document.activeElement === document.body || !document.activeElement.checkVisibility();
    if (hadFocus && hasLostFocus) find("call").focus();
  }

  #showLink() {
    const call = this.#call;
    this.find("to-run").hidden = !call?.runId;
    if (call?.runId) this.find("to-run").href = link({ ...call.scope, run: call.runId, span: "", pane: "run" });
  }

  #result(call) {
    const streamed = call.text && prose(call.text);
    const note = (text) => html("p", { class: "hint" }, text);
    switch (call.status) {
      case "running":
        return streamed;
      case "completed":
        if (call.output == null) return streamed || note("It returned nothing.");
        return typeof call.output === "string" ? prose(call.output) : code(call.output);
      case "paused":
        return [
          streamed,
          questionsOf(call.pause, {
            canApprove: this.api.access.can_approve,
            onAnswers: (answers) => this.#resume(call, answers),
          }),
        ];
      case "failed":
        return [streamed, problem(call.problem)];
      case "cancelled":
        return [
          streamed,
          note(
            call.streams
              ? "The server stops the run as soon as it notices. What it has done stays done."
              : "The page has stopped waiting, but the run goes on.",
          ),
        ];
      default:
        return [streamed, note(ENDINGS[call.status])];
    }
  }

  #resume({ id, scope, pause }, answers) {
    this.#send({ id, scope, body: `{"resume": ${JSON.stringify(pause.id)}, "answers": ${answers}}` });
  }
}

/** A name without a version runs what a release chooses, as the app's own calls do. */
async function loadTargets(api) {
  const lists = await Promise.all(
    ["agent", "graph"].map((kind) => api.all("registry/components", { kind, limit: 500 }, MAX_TARGETS)),
  );
  return [...new Set(lists.flat().flatMap(({ id }) => [unversioned(id), id]))];
}
