// Charts of metrics: a line for each run, or a mean and a band for each group of runs.

const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const SPLIT = /^(train|training|eval|val|valid|validation|test)[_/.-]|[_/.-](train|training|eval|val|valid|validation|test)(?=$| \(stage \d+\)$)/i;
const MOST_BAND_POINTS = 600;
const LEAST_TAIL = 0.05; // Of the x axis. Members that go on for less beyond their group's mean are not drawn there.

// Metrics that differ only in their split, such as `loss` and `eval_loss`, under the title of their shared chart.
function families(names) {
  const isHeldOut = (name) => SPLIT.test(name) && !/train/i.test(name.match(SPLIT)[0]);
  return [...grouped(names, (name) => name.replace(SPLIT, ""))].map(([stem, own]) => [own.length > 1 ? stem : own[0], own.sort((a, b) => isHeldOut(a) - isHeldOut(b))]);
}

// `seriesOf` returns what is to be drawn now. A series has a `name`, a `colour`, the names of its `runs`, and `members`,
// each a Map of curves.
// `settings` has `byTime`, `log` and `smoothing`.
function metricCard(key, title, names, seriesOf, settings, height, isAlone) {
  return card(title, null, chart(`${key} ${title}`, height, () => {
    const lines = seriesOf().flatMap((series) => names.map((name, index) => ({
      name: isAlone ? name : names.length > 1 ? `${series.name}, ${name}` : series.name, series, metric: name,
      tone: isAlone ? seriesColour(index) : series.colour, dash: isAlone ? "solid" : DASHES[index % DASHES.length],
      curves: series.members.map((member) => member.get(name)).filter(Boolean),
    }))).filter((line) => line.curves.length);
    const curves = lines.flatMap((line) => line.curves), along = settings.byTime ? "time" : "step";
    const [unit, size] = settings.byTime ? timeUnit(extent(curves.map((curve) => curve.time.at(-1)))[1]) : [plain(unique(curves.map((curve) => curve.axis ?? "step")).join(" or ")) || "step", 1];
    const labels = lines.map((line) => line.name), isAligned = curves.every((curve) => isSame(curve[along], curves[0][along]));
    // A box for all lines has the nearest value of each, so it needs their places, unless those are the same.
    const isUnified = lines.length <= 12, place = isAligned && isUnified ? "" : ` at ${placeText(unit, settings.byTime)}`;
    const traces = lines.flatMap((line) => {
      const points = line.curves.map((curve) => [curve[along].map((each) => each / size), curve.value]);
      const own = { ...line, label: clipped(line.name, 40, labels), place, names: [line.name, line.metric, line.series.name, ...(line.series.runs ?? [])] };
      return points.length > 1 ? bandTraces(own, points.map(([x, y]) => [x, smoothed(y, settings.smoothing)])) : lineTraces(own, ...points[0], settings.smoothing);
    });
    const marks = lines.flatMap((line) => notFiniteTrace(line, along, size));
    const xaxis = { name: unit, showgrid: false, spikecolor: colour("faint"), spikethickness: 1, spikedash: "solid", ...(place && { unifiedhovertitle: { text: "nearest values" } }) };
    const layout = { hovermode: isUnified ? "x unified" : "closest", xaxis, yaxis: { log: settings.log } };
    if (marks.length) layout.yaxis2 = { overlaying: "y", visible: false, range: [0, 1], fixedrange: true };
    const thinned = curves.find((curve) => curve.count > curve.value.length);
    const notes = [
      ...bandNotes(traces),
      ...notFiniteNotes(lines, isAlone && names.length === 1),
      thinned && `The highs and lows of ${plural(thinned.count, "point")}.`,
    ];
    return [[...traces, ...marks], layout, { keys: lineKeys(lines, names, isAlone), notes }];
  }));
}

const isSame = (a, b) => a.length === b.length && a.every((each, index) => each === b[index]);
const placeText = (unit, byTime) => (byTime ? `%{x:.4~g} ${unit}` : `${unit} %{x:,.12~g}`);

function lineKeys(lines, names, isAlone) {
  if (isAlone) return names.length > 1 ? lines.map((line) => [line.name, line.tone, "solid"]) : [];
  const splits = names.length > 1 ? names.map((name, index) => [name, "var(--muted)", DASHES[index % DASHES.length]]) : [];
  return [...splits, ...unique(lines.map((line) => line.series)).map((series) => [series.name, series.colour])];
}

// A line has a `name`, its `label` and `place` for a hover box, and the `names` that pick it out.
function lineTraces({ name, label, place, names, tone, dash }, x, y, smoothing) {
  const style = { name: plain(name), line: { color: tone, dash, width: x.length > 500 ? 1.2 : 2 }, marker: { size: 5 }, mode: x.length < 25 ? "lines+markers" : "lines" };
  return [
    ...(smoothing ? [{ ...unjoined(x, y), ...style, opacity: 0.22, hoverinfo: "skip", meta: { isAid: true, names } }] : []),
    { ...unjoined(x, smoothed(y, smoothing)), ...style, meta: { names }, hovertemplate: `${label}: %{y:.6~g}${place}<extra></extra>` },
  ];
}

function bandNotes(traces) {
  const has = (part) => traces.some((trace) => trace.meta?.part === part);
  return [
    has("band") && "The mean of each group, with a band from its lowest to its highest, for as long as all its members have values.",
    has("singles") && "Thin lines are single members, where they are in no mean.",
  ].filter(Boolean);
}

// `others` belong to the group, and have no part in its mean.
function bandTraces({ name, label, place, names, tone, dash }, members, others = []) {
  const { x, mean, low, high } = band(members), [first, last] = extent(members.flatMap(([xs]) => xs)), slack = LEAST_TAIL * (last - first);
  const only = ([xs, ys], isKept) => [xs.filter(isKept), ys.filter((_, index) => isKept(xs[index]))];
  const beyond = (member) => {
    const [from, to] = extent(member[0]);
    return [from < x[0] - slack && only(member, (at) => at <= x[0]), to > x.at(-1) + slack && only(member, (at) => at >= x.at(-1))].filter(Boolean);
  };
  const singles = [...(x.length ? members.flatMap(beyond) : members), ...others], line = { color: tone, dash };
  return [
    x.length > 0 && {
      type: "scatter", mode: "lines", name: plain(`${name} band`), x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()], hoverinfo: "skip",
      line: { width: 0, color: tone }, fill: "toself", fillcolor: tone, opacity: 0.18, meta: { isAid: true, names, part: "band" },
    },
    x.length > 0 && {
      type: "scatter", mode: x.length < 25 ? "lines+markers" : "lines", name: plain(name), x, y: mean, line: { ...line, width: 2 }, marker: { size: 5 }, meta: { names },
      customdata: x.map((_, index) => [low[index], high[index]]),
      hovertemplate: `${label}: %{y:.5~g} (%{customdata[0]:.5~g} to %{customdata[1]:.5~g}, n=${members.length})${place}<extra></extra>`,
    },
    singles.length > 0 && bundle(singles, {
      name: plain(`${name} singles`), mode: singles.some(([xs]) => xs.length === 1) ? "lines+markers" : "lines", line: { ...line, width: 0.8 }, marker: { size: 3 }, opacity: 0.6,
      meta: { names, part: "singles" }, hovertemplate: null, hoverinfo: "skip",
    }),
  ].filter(Boolean);
}

// Members need not log at the same steps, so each is interpolated. A mean of only those that went further, such as the
// trials that were not pruned, would pass for the group's.
function band(members) {
  const ends = members.map(([xs]) => extent(xs)), from = extent(ends.map(([first]) => first))[1], to = extent(ends.map(([, last]) => last))[0];
  const x = sample(unique(members.flatMap(([xs]) => xs)).filter((at) => at >= from && at <= to).sort((a, b) => a - b), MOST_BAND_POINTS, 0), columns = x.map(() => []);
  for (const [xs, ys] of members) {
    const points = xs.map((each, index) => [each, ys[index]]).sort(([a], [b]) => a - b);
    let next = 0;
    x.forEach((at, index) => {
      while (points[next][0] < at) next++;
      const [before, after] = [points[next - 1], points[next]];
      columns[index].push(after[0] === at ? after[1] : before[1] + ((after[1] - before[1]) * (at - before[0])) / (after[0] - before[0]));
    });
  }
  return {
    x, mean: columns.map((values) => values.reduce((sum, value) => sum + value / values.length, 0)),
    low: columns.map((values) => extent(values)[0]), high: columns.map((values) => extent(values)[1]),
  };
}

// A value that is not finite has no height, so it is marked along the top, on an axis of its own.
function notFiniteTrace({ name, tone, curves }, along, size) {
  const lines = curves.flatMap((curve) => curve.gaps).map((gap) => {
    const ends = unique(gap[along]).map((each) => each / size);
    return [ends, ends.map(() => 0.97), `${clipped(name, 40)}: ${gapText(gap)}`];
  });
  const style = { name: "not finite", yaxis: "y2", mode: "lines+markers", cliponaxis: false, meta: { isAid: true }, line: { color: tone, width: 1, dash: "dot" } };
  return lines.length ? [bundle(lines, { ...style, marker: { symbol: "x", size: 9, color: colour("failed") } })] : [];
}

const gapText = ({ value, count, step: [first, last] }) => (count === 1 ? `${value} at step ${first}` : `not finite from step ${first} to ${last}`);

function notFiniteNotes(lines, isOnlyLine) {
  const notes = unique(lines.flatMap((line) => line.curves.filter((curve) => curve.gaps.length).map(({ gaps, notFinite }) => {
    const text = gaps.length > 3 ? `${plural(notFinite, "value")} are not finite, the first at step ${gaps[0].step[0]}` : gaps.map(gapText).join(", ");
    return isOnlyLine ? text : `${line.name}: ${text}`;
  })));
  return notes.length ? [`✕ ${notes.slice(0, 3).join("; ")}${notes.length > 3 ? `; and ${plural(notes.length - 3, "more curve")}` : ""}`] : [];
}

// Where a restart goes back to a checkpoint's step, no line is drawn backwards.
function unjoined(xs, ys) {
  const x = [], y = [];
  xs.forEach((each, index) => {
    if (each < xs[index - 1]) x.push(null), y.push(null);
    x.push(each), y.push(ys[index]);
  });
  return { type: "scatter", x, y };
}

// An exponential average, without the pull towards zero at its start.
function smoothed(values, weight) {
  let sum = 0;
  return weight ? values.map((value, index) => (sum = sum * weight + value * (1 - weight)) / (1 - weight ** (index + 1))) : values;
}
