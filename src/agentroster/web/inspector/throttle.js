// Turns a burst of requests for some work into few calls, which never overlap.

const LONGEST_PAUSE_MS = 30_000;

/** After each call it rests for `pauseMs`, or for `backOff` times as long as the call took if that is longer. */
export function throttled(work, pauseMs, backOff = 0) {
  let busy = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (busy) return;
    busy = true;
    try {
      while (wanted) {
        wanted = false;
        const began = performance.now();
        await work();
        const earned = Math.min(backOff * (performance.now() - began), LONGEST_PAUSE_MS);
        await new Promise((resolve) => setTimeout(resolve, Math.max(pauseMs, earned)));
      }
    } finally {
      busy = false;
    }
  };
}
