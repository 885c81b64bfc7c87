// Put the page together, in the system's theme until the reader picks the other.

const systemDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => view.get("dark") ?? systemDark.matches;
const themeButton = el("button", { onclick: () => (view.set("dark", !isDark()), render()) });
const content = el("main"), links = keyed("links", el("nav")), footer = el("footer"), liveStatus = el("span.status.live", { hidden: true });
let dataText = document.getElementById("data").textContent;

// Builds the page from the data, which it parses anew because the pages add to it.
function render(text = dataText, place = readPlace()) {
  const data = JSON.parse((dataText = text));
  document.documentElement.dataset.theme = isDark() && !isPrinting() ? "dark" : "light";
  themeButton.textContent = isDark() ? "Light" : "Dark";
  colours.clear();
  content.replaceChildren(...(data.kind === "sweep" ? sweepPage : runsPage)(data).filter(Boolean));
  links.replaceChildren(...[...content.querySelectorAll("section")].map((each) => el("a", { href: `#${each.id}` }, each.querySelector("h2").textContent)));
  footer.textContent = `Written by Hostler ${data.version} on ${dated(data.written)}. Drag in a chart to zoom, and double-click to go back.`;
  fillPanel();
  restorePlace(place);
  return data;
}

document.body.append(el("div.bar", {}, el("div", {}, el("span.brand", {}, "hostler"), links, liveStatus, themeButton)), content, footer, panel);
systemDark.onchange = () => (view.delete("dark"), render());

// Charts have their sizes in pixels, and no script runs once the paper's is known. So the page takes a width that fits.
addEventListener("beforeprint", () => {
  const place = readPlace();
  document.documentElement.classList.add("printing");
  render();
  [...stale].forEach(draw);
  addEventListener("afterprint", () => (document.documentElement.classList.remove("printing"), render(dataText, place)), { once: true });
});

const { live, written, status, runs = [], sweeps = [] } = render(dataText, history.state?.place);
const isUnfinished = [{ status }, ...runs, ...sweeps].some((each) => ["running", "pending"].includes(each.status));
if (history.state?.view) {
  history.replaceState({ nonce: history.state.nonce }, "");
  // Until the page has loaded, Chromium would go back to its offset in the page as it was.
  addEventListener("load", () => setTimeout(() => (history.scrollRestoration = "auto")));
}
if (live) follow(live, written, Object.assign(liveStatus, { hidden: false }));
else if (isUnfinished) showFrozen(liveStatus, `not updated since ${dated(written)}`);
