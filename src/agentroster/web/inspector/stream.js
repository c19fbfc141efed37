// Follows the event stream, and resumes it after a break.

import { messagesOf } from "./api.js";

const FIRST_WAIT_MS = 500;
const LONGEST_WAIT_MS = 5000;
const LONGEST_SILENCE_MS = 35_000; // the server tells its position at least every 20 seconds

/** Runs until the API's scope ends. States are `live`, `reconnecting` and `refused`. */
export async function follow(api, { onEvent, onGap, onState }) {
  let position = null;
  let wait = FIRST_WAIT_MS;

  async function listen() {
    const silence = new AbortController();
    const watchdog = () => setTimeout(() => silence.abort(), LONGEST_SILENCE_MS);
    let timer = watchdog();
    let isLive = false;
    try {
      const headers = position ? { "Last-Event-ID": position } : {};
      const response = await api.within(silence.signal, api.scope).request("events/stream", {}, { headers });
      for await (const { id, event, data } of messagesOf(response)) {
        if (api.signal.aborted) return;
        clearTimeout(timer);
        [timer, wait, position] = [watchdog(), FIRST_WAIT_MS, id ?? position];
        if (!isLive) onState("live");
        isLive = true;
        if (event === "gap") onGap();
        else if (event === "message") onEvent(data);
      }
    } finally {
      clearTimeout(timer);
    }
  }

  while (!api.signal.aborted) {
    const error = await listen().catch((error) => error);
    if (api.signal.aborted) return;
    if (position && [400, 422].includes(error?.status)) {
      position = null; // the server no longer understands it
      onGap();
    }
    onState(error?.refused ? "refused" : "reconnecting");
    await new Promise((resolve) => setTimeout(resolve, wait));
    wait = Math.min(wait * 2, LONGEST_WAIT_MS);
  }
}
