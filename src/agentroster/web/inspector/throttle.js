// Turns a burst of requests for some work into few calls, which never overlap.

export function throttled(work, pauseMs) {
  let busy = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (busy) return;
    busy = true;
    try {
      while (wanted) {
        wanted = false;
        await work();
        await new Promise((resolve) => setTimeout(resolve, pauseMs));
      }
    } finally {
      busy = false;
    }
  };
}
