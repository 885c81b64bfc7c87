// A run's workers: their timeline, their use of resources and their logs.

const RESOURCES = [["cpu", "CPU", "cores", 1], ["memory", "Memory", "GiB", 2 ** 30], ["gpu", "GPU", "% busy", 1], ["gpu_memory", "GPU memory", "GiB", 2 ** 30]];
const MARKS = { failure: "failed", restart: "muted", resume: "muted", stopping: "pruned", finding: "pruned" };

const rule = (x, tone) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: colour(tone), width: 1, dash: "dot" } });

// `detailed` are the runs that get a timeline, and `shownRuns` returns those that the reader has chosen.
function workersSection(runs, detailed, shownRuns) {
  const timelines = detailed.filter((run) => run.lives.length).map((run) => workersCard("page", run, runs.length > 1 ? run.name : "Timeline"));
  const usage = RESOURCES.map((resource) => usageCard(runs, shownRuns, ...resource)).filter(Boolean);
  const cards = grid(usage);
  if (usage.length === 4) cards.style.setProperty("--least", "480px");
  return timelines.length + usage.length > 0 && section("Workers", null, stack(usage.length > 0 && cards, runs.length > 1 ? grid(timelines) : timelines));
}

function workersCard(place, run, title) {
  const ranks = unique(run.lives.map((life) => life.rank)).sort((a, b) => a - b);
  const isSpread = unique(run.workers.map((worker) => worker.host)).length > 1;
  const rows = ranks.map((rank) => {
    const worker = run.workers[rank];
    return `rank ${rank}${worker && worker.role !== "worker" ? ` ${worker.role}` : ""}${worker && isSpread ? ` on ${worker.host}` : ""}`;
  });
  const spans = run.lives.map((life) => {
    const lines = [`rank ${life.rank}, attempt ${life.attempt}`, `${life.mode && `${life.mode} start, `}${duration(life.ended - life.began)}`, life.ending];
    return { ...life, row: ranks.indexOf(life.rank), label: () => lines.filter(Boolean).map(plain).join("<br>") };
  });
  const decorate = (size) => [
    [{
      type: "scatter", mode: "markers", x: run.checkpoints.time.map((time) => time / size), y: run.checkpoints.time.map(() => 0),
      marker: { symbol: "diamond", size: 6, color: colour("card") }, customdata: run.checkpoints.step,
      hovertemplate: "checkpoint %{customdata}<extra></extra>",
    }],
    run.marks.map((mark) => rule(mark.time / size, MARKS[mark.kind])),
  ];
  const events = run.marks.length > 0 && definitions(run.marks.slice(-20).map((mark) => [`at ${duration(mark.time)}`, mark.text]));
  const key = statusLegend(spans.map((span) => span.status));
  if (run.checkpoints.count) key.append(el("span", {}, "◇ checkpoint"));
  return card(title, key, timeline(`${place} timeline ${run.name}`, rows, spans, decorate), events);
}

// Of one run, each rank has its colour; of several, each run.
function usageCard(runs, shownRuns, field, title, unit, size) {
  if (!runs.some((run) => run.usage[field].length)) return null;
  return card(title, null, chart(`usage ${field}`, 190, () => {
    const lines = shownRuns().flatMap((run) => run.usage[field].map(([rank, curve]) => ({ run, rank, curve, tone: runs.length > 1 ? run.colour : seriesColour(rank) })));
    const [timeName, timeSize] = timeUnit(extent(lines.map(({ curve }) => curve.time.at(-1)))[1]);
    const keys = [...new Map(lines.map(({ run, rank, tone }) => [runs.length > 1 ? run.name : `rank ${rank}`, tone]))];
    return [
      lines.map(({ run, rank, curve, tone }) => ({
        type: "scatter", mode: curve.count < 25 ? "lines+markers" : "lines", marker: { size: 5 }, line: { color: tone, width: 1.6 }, meta: { names: [run.name, `rank ${rank}`] },
        x: curve.time.map((time) => time / timeSize), y: curve.value.map((value) => value / size),
        hovertemplate: `${clipped(run.name, 40, keys.map(([name]) => name))}, rank ${rank}: %{y:.3~g}<extra></extra>`,
      })),
      { xaxis: { name: timeName, showgrid: false, rangemode: "tozero" }, yaxis: { name: unit, rangemode: "tozero" } },
      { keys: runs.length > 1 || keys.length > 1 ? keys : [] },
    ];
  }));
}

function logCards(place, run, isAlone) {
  return run.logs.map((log, index) => {
    const key = `${place} ${run.name} ${log.file}`, summary = [`${isAlone ? "" : `${run.name}, `}rank ${log.rank} `, note(`the end of logs/${log.file}`)];
    return folded(key, log.failed || (isAlone && !index), summary, logText(key, log.text));
  });
}
