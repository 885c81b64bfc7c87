// Plotly, in the page's colours. Charts are SVG, so they need no GPU, and each is drawn when it comes into view.

// Plotly reads tags and entities in a label, and fields in a template.
const plain = (text) => String(text).replace(/[&<>%$]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const clipped = (text, most = 24, among = []) => plain(shortened(text, most, among));

const charts = new Map(), stale = new Set(), inView = new Set();

const viewWatcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) inView[isIntersecting ? "add" : "delete"](target);
  drawNext();
}, { rootMargin: "400px" });

const sizeWatcher = new ResizeObserver((entries) => {
  redraw(entries.map(({ target }) => target).filter((node) => node.drawnWidth && node.clientWidth && node.drawnWidth !== node.clientWidth));
});

// `figure` is given the zoom, and returns the traces, the layout, and perhaps `{keys, notes}` to put below the chart.
// It is called again whenever a setting changes. A rebuilt page gets the same element for a key, so nothing flickers.
function chart(key, height, figure, listeners = {}) {
  if (!charts.has(key)) {
    const node = el("div.chart", { key, caption: el("div.caption") });
    el("div.figure", {}, keyed(`chart ${key}`, el("div.scroll", {}, node)), node.caption, saveButtons(node));
    charts.set(key, node);
    viewWatcher.observe(node);
    sizeWatcher.observe(node);
  }
  const node = Object.assign(charts.get(key), { figure, listeners });
  node.style.height = `${height}px`;
  redraw([node]);
  return node.caption.parentNode;
}

function dropUnusedCharts() {
  for (const [key, node] of charts) {
    if (node.isConnected) continue;
    for (const watcher of [viewWatcher, sizeWatcher]) watcher.unobserve(node);
    charts.delete(key), stale.delete(node), inView.delete(node);
    Plotly.purge(node);
  }
}

function redraw(nodes = charts.values()) {
  for (const node of nodes) {
    stale.add(node);
    delete node.dataset.drawn;
  }
  drawNext();
}

const redrawWithin = (parent) => redraw(parent.querySelectorAll(".chart"));

// One at a time, so that the page answers in between.
function drawNext() {
  clearTimeout(drawNext.timer);
  drawNext.timer = setTimeout(() => {
    const node = [...stale].find((each) => inView.has(each));
    if (node) drawNext(), draw(node);
  });
}

function draw(node) {
  if (!stale.delete(node)) return;
  const zoom = view.get(`zoom ${node.key}`) ?? {};
  const [traces, own, { keys = [], notes = [] } = {}] = node.figure(zoom);
  // Steps and seconds are different axes, so a zoom along one says nothing of the other.
  const zoomX = zoom.along === own.xaxis?.name ? zoom.x : null;
  const along = (name) => (own[`${name}axis`]?.log ? traces.filter((trace) => !trace.meta?.isAid).flatMap((trace) => trace[name]) : []);
  const [xs, ys] = [along("x"), along("y")], [width, height] = [node.clientWidth, node.clientHeight];
  // Room for the usual labels. Plotly widens a margin that is too small, but only by drawing the chart a second time.
  const margin = { l: own.yaxis?.name ? 68 : 48, r: 20, t: 10, b: own.xaxis?.name ? 48 : 32 };
  const layout = {
    width, height, margin, showlegend: false,
    paper_bgcolor: colour("card"), plot_bgcolor: colour("card"), hovermode: "closest", dragmode: "zoom",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("faint"), font: { color: colour("ink"), size: 12 }, align: "left" },
    ...own, xaxis: axis(own.xaxis, xs, zoomX, Math.max(Math.floor(width / (own.xaxis?.log ? 72 : 52)), 3)), yaxis: axis({ showline: false, ...own.yaxis }, ys, zoom.y, 7),
  };
  const dropped = [...xs, ...ys].filter((value) => value !== null && value <= 0).length;
  const lines = [...notes, dropped > 0 && `The log scale leaves out ${plural(dropped, "value")} of 0 or less.`].filter(Boolean);
  const isFirst = !node.drawnWidth;
  Object.assign(node, { drawnWidth: width, along: own.xaxis?.name });
  const section = node.closest("section"), end = section?.getBoundingClientRect().bottom;
  node.caption.replaceChildren(...(keys.length ? [legend(keys, (name) => pickOut(name, [node]), `legend ${node.key}`)] : []), ...lines.map((line) => el("p.note", {}, line)));
  if (end < 0) scrollBy(0, section.getBoundingClientRect().bottom - end); // A caption above the window must not move what is in it.
  Plotly.react(node, traces, layout, { displayModeBar: false, showTips: false, doubleClick: false }).then(() => {
    if (isFirst && node.on) listen(node);
    if (!stale.has(node)) node.dataset.drawn = "yes";
  });
}

function listen(node) {
  const key = `zoom ${node.key}`;
  node.on("plotly_relayout", (changes) => {
    const moved = ["x", "y"].filter((name) => `${name}axis.range[0]` in changes || `${name}axis.range[1]` in changes);
    for (const name of moved) {
      const { range, type } = node.layout[`${name}axis`];
      Object.assign(remembered(key, {}), { [name]: range.map((end) => (type === "log" ? 10 ** end : end)) }, name === "x" && { along: node.along });
    }
    if (moved.length) redraw([node]);
  });
  node.on("plotly_doubleclick", () => (view.delete(key), redraw([node])));
  for (const event of ["plotly_click", "plotly_selected"]) node.on(event, (details) => node.listeners[event]?.(details));
}

// Fades all lines but those that have this among the `names` of their `meta`. Without a name, none is faded.
function pickOut(name, nodes = inView) {
  for (const node of nodes) {
    const lines = [...node.querySelectorAll(".scatterlayer > .trace")];
    const isOwn = (line) => line.__data__[0].trace.meta?.names?.includes(name), hasAny = lines.some(isOwn);
    for (const line of lines) line.classList.toggle("faded", hasAny && !isOwn(line));
  }
}

// Lines of one style as a single trace, since Plotly pays by the trace. A line is its x, its y, its label and its name.
function bundle(lines, style) {
  const [x, y, text, customdata] = [[], [], [], []];
  for (const [xs, ys, label, name] of lines) {
    xs.forEach((each, index) => (x.push(each), y.push(ys[index]), text.push(label), customdata.push(name)));
    for (const list of [x, y, text, customdata]) list.push(null);
  }
  return { type: "scatter", mode: "lines", x, y, text, customdata, hovertemplate: "%{text}<extra></extra>", ...style };
}

// At most `most` of the items, which come best first: the best, and an even sample of the rest down to the last.
function sample(items, most, best = 20) {
  if (items.length <= most) return items;
  const stride = (items.length - 1 - best) / (most - 1 - best);
  return Array.from({ length: most }, (_, index) => items[index < best ? index : best + Math.round((index - best) * stride)]);
}

const isWithin = (range, value) => !range || (value >= Math.min(...range) && value <= Math.max(...range));
