// Parallel coordinates. Plotly's own need WebGL and `eval`, so these are made of its plain lines.

const MOST_PARALLEL_LINES = 400, MOST_PARALLEL_AXES = 16, AXIS_PIXELS = 96;
const DRAG_SLACK = 0.025; // A drag that ends on a tick may miss it by a few pixels.

// A range holds values rather than places, so that it keeps its meaning when newer trials stretch the axis.
function isInRange(axes, { name, low, high, choices }, trial) {
  const own = axes.find((each) => each.id === name), value = own?.value(trial) ?? null;
  return value !== null && (choices ? choices.includes(own.choices?.[value]) : low <= value && value <= high);
}

// An axis has an `id`, a `name`, the `value` of a trial, and either `choices` or `log`. Trials come best first.
function parallelCard(axes, trials, filter) {
  const scales = axes.map((each) => parallelScale(each, trials)), xs = axes.map((_, index) => index);
  const line = (trial) => [xs, axes.map((each, index) => scales[index].place(each.value(trial))), trial.label, trial.id];
  const ranks = new Map(trials.map((trial, rank) => [trial, rank])), scoredCount = trials.filter((trial) => trial.values).length;

  function figure() {
    const chosen = new Set(filter.rows.filter((trial) => ranks.has(trial))), ramp = colour("ramp").split(" ");
    const drawn = sample(trials.filter((trial) => chosen.has(trial)), MOST_PARALLEL_LINES), width = drawn.length > 300 ? 0.7 : 1.3;
    const shade = (trial) => (trial.values ? Math.floor(Math.sqrt(ranks.get(trial) / scoredCount) * ramp.length) : null);
    const unscored = [...grouped(drawn.filter((trial) => !trial.values), (trial) => trial.status)];
    const traces = [
      bundle(sample(trials.filter((trial) => !chosen.has(trial)), 200).map(line), { line: { color: colour("grid"), width: 1 }, hoverinfo: "skip", hovertemplate: null }),
      ...unscored.map(([status, own]) => bundle(own.map(line), { name: status, line: { color: colour(status), width }, opacity: 0.35 })),
      ...ramp.map((color, index) => bundle(drawn.filter((trial) => shade(trial) === index).map(line), { line: { color, width }, opacity: 0.85 })).reverse(),
      bundle(drawn.filter((trial) => trial.values && !ranks.get(trial)).map(line), { mode: "lines+markers", line: { color: colour("best"), width: 2.5 } }),
      { type: "scatter", mode: "markers", x: [0], y: [0], marker: { opacity: 0 }, hoverinfo: "skip" }, // Plotly selects only where there are markers.
    ];
    const shapes = [
      ...xs.map((x) => ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, line: { color: colour("muted"), width: 1 } })),
      ...xs.flatMap((x) => filter.state.ranges.filter((range) => range.name === axes[x].id).map((range) => {
        const ends = range.choices ? extent(range.choices.map((choice) => axes[x].choices?.indexOf(choice))) : [range.low, range.high];
        const [y0, y1] = ends.map(scales[x].place);
        return { type: "line", x0: x, x1: x, y0: y0 - DRAG_SLACK, y1: y1 + DRAG_SLACK, opacity: 0.6, line: { color: colour("accent"), width: 9 } };
      })),
    ];
    const annotations = scales.flatMap(({ ticks }, x) => ticks.map(([y, text]) => ({
      x, y, text: clipped(text, 13, ticks.map(([, other]) => other)), showarrow: false, xanchor: "left", xshift: 4, bgcolor: `${colour("card")}d0`, font: { size: 10.5, color: colour("ink") },
    })));
    // The labels of the last axis need the same room in pixels at any width.
    const pixels = charts.get("parallel").clientWidth, spacing = (pixels - 44 - AXIS_PIXELS) / Math.max(xs.length - 1, 1);
    const names = axes.map((each) => clipped(each.name, Math.max(Math.floor(Math.min(spacing, 2 * 44 + 60) / 7), 8), axes.map(({ name }) => name)));
    const xaxis = { tickvals: xs, ticktext: names, tickangle: 0, side: "top", showline: false, showgrid: false, range: [-44 / spacing, xs.length - 1 + AXIS_PIXELS / spacing], tickfont: { size: 12, color: colour("ink") } };
    const layout = { shapes, annotations, margin: { l: 0, r: 0, t: 32, b: 4 }, selections: [], dragmode: "select", selectdirection: "d", xaxis, yaxis: { visible: false, range: [-0.05, 1.05] } };
    const keys = [["better", ramp[0], "solid"], ["worse", ramp.at(-1), "solid"], ...unscored.map(([status]) => [status, colour(status), "solid"])];
    const notes = [
      drawn.length < chosen.size && `The lines are the best and an even sample: ${drawn.length} of ${plural(chosen.size, "trial")}. A drag filters all of them.`,
      pixels > node.clientWidth && "Scroll sideways for the other axes.",
    ];
    return [traces, layout, { keys, notes }];
  }

  function onSelected(event) {
    if (!event?.range) return;
    const index = Math.max(0, Math.min(Math.round((event.range.x[0] + event.range.x[1]) / 2), xs.length - 1));
    const { id, name, choices } = axes[index], { values, place } = scales[index], [from, to] = extent(event.range.y);
    const slack = values.length <= 50 ? DRAG_SLACK : 0;
    const within = values.filter((value) => place(value) >= from - slack && place(value) <= to + slack).sort((a, b) => a - b);
    const [low, high] = [within[0], within.at(-1)], texts = choices && within.map((value) => choices[value]);
    const range = choices ? { choices: texts, label: `${name}: ${texts.join(", ")}` } : { low, high, label: `${name}: ${unique([low, high]).map((end) => brief(end, 3)).join(" to ")}` };
    filter.setRanges([...filter.state.ranges.filter((each) => each.name !== id), ...(within.length ? [{ name: id, ...range }] : [])]);
  }

  const node = chart("parallel", 340, figure, { plotly_selected: onSelected });
  charts.get("parallel").style.minWidth = `${44 + AXIS_PIXELS * axes.length}px`;
  filter.listeners.push(() => redrawWithin(node));
  return card("Parallel coordinates", note("Drag along an axis to filter the trials."), node);
}

function parallelScale({ value, choices, log }, trials) {
  const values = unique(trials.map(value)).filter((each) => each !== null), isLog = log && values.every((each) => each > 0);
  const forth = isLog ? Math.log10 : (each) => each, back = isLog ? (each) => 10 ** each : (each) => each;
  const [low, high] = extent(values).map(forth);
  const place = (each) => (each === null ? null : high > low ? (forth(each) - low) / (high - low) : 0.5);
  const isWhole = values.every(Number.isInteger), digits = isWhole ? Math.round : (each) => each;
  const marked = values.length <= (choices ? 16 : isWhole ? 12 : 8) ? values : choices ? [] : [0, 0.25, 0.5, 0.75, 1].map((share) => digits(back(low + share * (high - low))));
  const apart = [];
  for (const each of [...marked].sort((a, b) => a - b)) if (!apart.length || place(each) - place(apart.at(-1)) > 0.05) apart.push(each);
  return { values, place, ticks: apart.map((each) => [place(each), choices ? choices[each] : brief(each, 3)]) };
}
