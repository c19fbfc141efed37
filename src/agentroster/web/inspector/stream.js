// Follows the event stream, and resumes it after a break. EventSource cannot send a token, so this uses fetch.

const FIRST_WAIT_MS = 500;
const LONGEST_WAIT_MS = 10_000;

async function* messages(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let message = { data: [] };
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines) {
      const [, field, value] = /^([^:]*):? ?(.*)$/s.exec(line);
      if (field === "data") message.data.push(value);
      else if (field === "id" || field === "event") message[field] = value;
      else if (!line) {
        yield message;
        message = { data: [] };
      }
    }
  }
}

/** Runs until the API's scope ends or the server refuses. States are `live`, `reconnecting` and `refused`. */
export async function follow(api, { onEvent, onGap, onState }) {
  let position = null;
  let wait = FIRST_WAIT_MS;
  while (!api.signal.aborted) {
    try {
      const response = await api.request("events/stream", {}, { headers: position ? { "Last-Event-ID": position } : {} });
      onState("live");
      for await (const { id, event = "message", data } of messages(response.body)) {
        if (api.signal.aborted) return;
        wait = FIRST_WAIT_MS;
        position = id ?? position;
        if (event === "gap") onGap();
        else if (event === "message" && data.length) onEvent(JSON.parse(data.join("\n")));
      }
    } catch (error) {
      if (error.refused) return onState("refused");
      if (position && (error.status === 400 || error.status === 422)) {
        position = null; // the server no longer understands it
        onGap();
      }
    }
    if (api.signal.aborted) return;
    onState("reconnecting");
    await new Promise((resolve) => setTimeout(resolve, wait));
    wait = Math.min(wait * 2, LONGEST_WAIT_MS);
  }
}
