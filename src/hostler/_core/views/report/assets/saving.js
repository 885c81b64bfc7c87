// A chart as a file. Its title, legend and notes are parts of the page, so they are put into the picture here.

const SAVED_WIDTH = 900, KEY_HEIGHT = 19, NOTE_HEIGHT = 15, NOTE_LETTERS = 130;

function saveButtons(node) {
  const button = (format) => el("button", { ariaLabel: `Save as ${format.toUpperCase()}`, onclick: () => saveChart(node, format) }, format.toUpperCase());
  return el("div.save", {}, note("Save as"), button("svg"), button("png"));
}

async function saveChart(node, format) {
  draw(node);
  const own = node.closest(".card"), title = own.querySelector("h3")?.textContent ?? "chart";
  const keys = [...own.querySelectorAll(".legend > span")].map(legendTrace);
  const lines = [...node.caption.querySelectorAll("p")].flatMap((each) => each.textContent.match(new RegExp(`\\S.{0,${NOTE_LETTERS}}(?=\\s|$)|\\S{1,${NOTE_LETTERS}}`, "g")) ?? []);
  const { margin } = node.layout, top = margin.t + 44, below = NOTE_HEIGHT * lines.length;
  const width = Math.max(SAVED_WIDTH, node.clientWidth), height = Math.max(node.clientHeight, 380, KEY_HEIGHT * keys.length + 80) + 44 + below;
  const notes = { text: lines.map(plain).join("<br>"), xref: "paper", yref: "paper", x: 0, y: 0, xanchor: "left", yanchor: "top", yshift: -margin.b - 4, align: "left", showarrow: false };
  // The keys' traces have no points, so the ranges are fixed as the reader sees them.
  const fixed = (name) => ({ ...node.layout[name], autorange: false });
  const layout = {
    ...node.layout, width, height, xaxis: fixed("xaxis"), yaxis: fixed("yaxis"), margin: { ...margin, t: top, b: margin.b + below + 8 },
    title: { text: clipped(title, 90), x: 0, xref: "paper", y: 1, yanchor: "top", pad: { t: 14 }, font: { size: 15, color: colour("ink") } },
    showlegend: keys.length > 0, annotations: [...(node.layout.annotations ?? []), ...(lines.length ? [notes] : [])],
  };
  const data = [...node.data.map((trace) => ({ ...trace, showlegend: false })), ...keys];
  const href = await Plotly.toImage({ data, layout }, { format, width, height, scale: format === "png" ? 2 : 1 });
  el("a", { href, download: `${title.replace(/[^\p{L}\p{N}_=-]+/gu, "-").slice(0, 80)}.${format}` }).click();
}

function legendTrace(key) {
  const mark = key.firstElementChild, dash = mark?.classList.contains("stroke") && mark.classList[1];
  const color = mark ? getComputedStyle(mark).getPropertyValue("--tone").trim() : colour("card");
  return { type: "scatter", x: [null], y: [null], name: plain(key.textContent), mode: dash ? "lines" : "markers", line: { color, dash: dash || "solid" }, marker: { color, size: 9 } };
}
