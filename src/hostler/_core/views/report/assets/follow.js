// Keeps the page of `hostler report --follow` current. A page from a file may fetch nothing, but it may load a script,
// so the command keeps the newest data in one beside it, which calls `hostlerUpdate`.

const POLL_MILLISECONDS = 1000, LEAST_SILENCE_MILLISECONDS = 15_000;

const timeText = (seconds) => new Date(seconds * 1000).toLocaleTimeString();

// Says that what the page shows as running may have ended since.
function showFrozen(status, text) {
  toned(Object.assign(status, { hidden: false }), "var(--stopped)").replaceChildren(text);
  document.documentElement.classList.add("frozen");
}

// `file` is that script's name. It runs only with `nonce`, which the page's policy names.
function follow({ file, nonce }, written, status) {
  let isPointerDown = false, heard = Date.now(), interval = 0;
  addEventListener("pointerdown", () => (isPointerDown = true), true);
  for (const event of ["pointerup", "pointercancel", "blur"]) addEventListener(event, () => (isPointerDown = false), event !== "blur");
  addEventListener("pointermove", ({ buttons }) => (isPointerDown = buttons > 0), true);
  // A rebuild would end a drag, close a menu, or drop the text that is selected for copying.
  const isBusy = () => isPointerDown || (CSS.supports("selector(:open)") && document.querySelector("select:open")) || (document.activeElement?.type !== "search" && String(getSelection()) !== "");

  function showState() {
    // The command has been killed, if its script stays as it is for several times as long as it took before.
    if (!isBusy() && Date.now() - heard > Math.max(LEAST_SILENCE_MILLISECONDS, 4 * interval)) return showFrozen(status, `no update since ${timeText(written)}`);
    const isPaused = isBusy() && !isPointerDown;
    toned(status, `var(--${isPaused ? "pruned" : "running"})`).replaceChildren(`${isPaused ? "paused for your selection, " : ""}as of ${timeText(written)}`);
    document.documentElement.classList.remove("frozen");
  }

  window.hostlerUpdate = (time, text) => {
    if (time <= written || isBusy()) return;
    [written, heard, interval] = [time, Date.now(), Date.now() - heard];
    render(text);
  };

  // Chromium takes a file's length before it opens it, so a script that was replaced in between can arrive cut short.
  // The next poll makes up for it. Only an error of that script lacks a file name, which the browser keeps from us.
  addEventListener("error", (event) => event.filename === "" && event.preventDefault());

  // The command deletes the script once it has written the final page. If a reload brings this page again, it is a copy.
  function onMissing() {
    if (history.state?.nonce === nonce) return showFrozen(status, "no longer updated");
    history.scrollRestoration = "manual";
    history.replaceState({ view, place: readPlace(), nonce }, "", location.href.split("#")[0]); // A section's link would take the focus and the place.
    location.reload();
  }

  function poll() {
    if (isBusy()) return (heard = Date.now()), showState(), setTimeout(poll, POLL_MILLISECONDS);
    const began = performance.now(), script = el("script", { nonce, src: `${encodeURIComponent(file)}?${Date.now()}` });
    script.onload = () => (script.remove(), showState(), setTimeout(poll, Math.max(POLL_MILLISECONDS, 5 * (performance.now() - began))));
    script.onerror = onMissing;
    document.head.append(script);
  }

  showState();
  poll();
}
