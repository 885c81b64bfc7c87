// Sweeps beside each other: their best trials, how soon they found them, and how their scores are spread.

function sweepsSection(sweeps) {
  const settings = remembered("sweeps", { byTime: false, log: false });
  // One entry for each objective of each sweep. Only those of the same name and goal share a chart.
  const entries = sweeps.flatMap((sweep, index) => sweep.objectives.map((objective) => ({ ...objective, sweep, tone: seriesColour(index), params: new Map(objective.params) })));
  const columns = [
    { name: "sweep", value: ({ sweep }) => sweep.name, show: ({ sweep, tone }) => el("span.name", {}, swatch(tone), sweep.name) },
    { name: "status", value: ({ sweep }) => sweep.status, show: ({ sweep }) => badge(sweep.status) },
    { name: "goal", value: ({ goal, name }) => `${goal} ${name}` },
    { name: "best", value: (entry) => entry.best },
    { name: "best trial", value: (entry) => entry.trial },
    ...parameterColumns(entries).filter((column) => column.differs || sweeps.some((sweep) => sweep.swept.includes(column.name))),
    { name: "trials", value: ({ sweep }) => sweep.count, show: ({ sweep }) => sweep.counts, left: true },
    { name: "ran for", value: ({ sweep }) => sweep.seconds, show: ({ sweep }) => sweep.took },
  ];
  const charts = [...grouped(entries.filter((entry) => entry.scores.length), ({ goal, name }) => `${goal} ${name}`)].map(([goal, own]) =>
    el("div.grid.wide-first", {}, sweepsProgressCard(goal, own, settings), sweepsSpreadCard(goal, own, settings)));
  return section("Sweeps", [toggle("By time", "sweeps", "byTime"), toggle("Log scale", "sweeps", "log")], stack(card(null, null, table("sweeps", columns, entries)), charts));
}

// A score is the number of trials up to it, the seconds that the sweep had run by then, and its value.
function sweepsProgressCard(goal, entries, settings) {
  return card("Best so far", note(goal), chart(`sweeps progress ${goal}`, 280, () => {
    const [unit, size] = settings.byTime ? timeUnit(extent(entries.map(({ sweep }) => sweep.seconds))[1]) : ["trials", 1], along = settings.byTime ? 1 : 0;
    const traces = entries.map(({ sweep, scores, tone, goal: direction }) => {
      const ordered = [...scores].sort((a, b) => a[along] - b[along]), found = records(ordered, (score) => score[2], direction === "maximize" ? -1 : 1);
      return {
        type: "scatter", mode: "lines+markers", name: plain(sweep.name), meta: { names: [sweep.name] }, line: { shape: "hv", color: tone, width: 2 }, marker: { size: [...found.map(() => 6), 0], opacity: 1, line: { width: 0 } },
        x: [...found.map((score) => score[along]), settings.byTime ? sweep.seconds : sweep.count].map((each) => each / size), y: [...found, found.at(-1)].map((score) => score[2]),
        hovertemplate: `${clipped(sweep.name, 40, entries.map((each) => each.sweep.name))}: %{y:.6~g}<extra></extra>`,
      };
    });
    const keys = entries.map(({ sweep, tone }) => [sweep.name, tone]);
    return [traces, { xaxis: { name: unit, showgrid: false, rangemode: "tozero", nticks: 12 }, yaxis: { name: entries[0].name, log: settings.log } }, { keys }];
  }));
}

function sweepsSpreadCard(goal, entries, settings) {
  return card("All scores", note("range, quartiles and median"), chart(`sweeps spread ${goal}`, 280, () => [
    entries.map(({ scores, tone }, index) => ({ type: "box", x0: index, y: scores.map((score) => score[2]), boxpoints: false, line: { color: tone, width: 1.5 }, hoverinfo: "y", yhoverformat: ".5~g" })),
    { xaxis: { ...namedTicks(entries.map(({ sweep }) => sweep.name)), showgrid: false }, yaxis: { log: settings.log } },
  ]));
}
