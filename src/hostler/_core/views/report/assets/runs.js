// The page of one run, of several, of a model's actions, or of runs and sweeps together.

const MOST_DETAILED_RUNS = 8; // Of more, the timelines, logs and commands are only in the panel.
const SEED = /(^|[._-])seed$/i;

function runsPage({ runs, sweeps, diffs, pictures, title, kind, groupBy, leftOut }) {
  for (const run of runs) Object.assign(run, { curves: new Map(run.curves), row: runRow(run) });
  const [only] = runs.length === 1 && !sweeps.length ? runs : [], detailed = runs.length <= MOST_DETAILED_RUNS ? runs : [];
  const noun = kind === "model" ? "action" : "run", hidden = remembered("hidden", new Set());
  const columns = runColumns(runs, hidden), filter = rowFilter("runs", runs.map((run) => run.row), columns, noun, "lr < 0.01 and status = succeeded");
  const shownRuns = () => filter.rows.map((row) => row.run).filter((run) => !hidden.has(run.name));
  const failed = runs.filter((run) => run.failure), logs = detailed.flatMap((run) => logCards("page", run, run === only));
  const counts = [[runs, noun], [sweeps, "sweep"]].filter(([own]) => own.length).map(([own, name]) => plural(own.length, name)).join(" and ");
  const isLong = runs.length + sweeps.length > 4 && kind !== "model", targets = unique([...runs, ...sweeps].map((each) => each.target));
  const ways = groupings(runs, groupBy).map(withoutUnfinished), way = ways.find(([id]) => id === view.get("grouping")) ?? ways[0], [, , groupOf] = way;
  [...grouped(runs, groupOf ?? ((run) => run.name)).values()].forEach((own, index) => own.forEach((run) => (run.colour = seriesColour(index))));
  filter.listeners.push(() => redraw());
  panelContents.set("run", (name) => runPanel(runs.find((run) => run.name === name)));
  panelContents.set("picture", (name) => pictures.filter((each) => each.name === name).flatMap(({ url }) => [name, el("div.scroll", {}, el("img", { src: url, alt: name }))]));
  return [
    only ? runHeader(only) : pageHeader(isLong ? counts : title, null, !isLong && counts, targets.length > 4 ? plural(targets.length, "target") : targets.join(", ")),
    leftOut > 0 && el("p.card", {}, `${plural(leftOut, "more run")} matched. Choose among them with --where, --sort and --limit.`),
    sweeps.length > 0 && sweepsSection(sweeps),
    only ? runTiles(only) : runs.length > 0 && section(kind === "model" ? "Actions" : "Runs", note("Click one for its details."), runsTable(runs, columns, filter)),
    failed.length > 0 && section("Failure", null, stack(failed.map((run) => (failed.length > 3 ? folded(`failure ${run.name}`, false, run.name, el("pre", {}, run.failure)) : failureCard(run.name, run.failure))))),
    runs.some((run) => run.findings.length) && section("Findings", null, stack(runs.flatMap((run) => findingCards(run, !only)))),
    runs.length > 0 && metricsSection(runs, shownRuns, ways, way),
    differencesSection(diffs),
    pictures.length > 0 && section("Pictures", note("Click one to enlarge it."), grid(pictures.map(pictureCard))),
    workersSection(runs, detailed, shownRuns),
    logs.length > 0 && section("Logs", null, stack(logs)),
    detailed.length > 0 && section("Repeat it", null, stack(detailed.map((run) => (only ? repeatCards(run) : folded(`repeat ${run.name}`, false, run.name, repeatCards(run)))))),
  ];
}

// A run as filter expressions see it.
function runRow(run) {
  const { name, status, tags, created, seconds } = run;
  return { run, name, status, tags, created, seconds, result: run.score ?? run.result, params: new Map(run.params), metrics: metricsOf(run.values) };
}

function runHeader(run) {
  const strategy = run.strategy !== "off" && `strategy ${run.strategy}`, tags = run.tags.length > 0 && `tagged ${run.tags.join(", ")}`;
  return pageHeader(run.name, run.status, el("code", {}, run.target), strategy, run.created && dated(run.created), run.reason && `stopped by ${run.reason}`, tags);
}

// Losses and accuracies first, since a script may log many other things before them.
function mainMetricsFirst(names) {
  const rank = (name) => (/(^|[_/.-])(loss|acc|accuracy)( \(stage \d+\))?$/i.test(name) ? 0 : 1);
  return [...names].sort((a, b) => rank(a) - rank(b));
}

function runTiles(run) {
  const hosts = unique(run.workers.map((worker) => worker.host)).filter(Boolean), { metrics } = run.row, hasScore = run.score !== null;
  return tiles(
    hasScore && ["result", brief(run.score), "from the chief"],
    ...mainMetricsFirst(metrics.keys()).slice(0, hasScore ? 3 : 4).map((name) => [name, brief(metrics.get(name)), "last value"]),
    ["ran for", run.took, run.step !== null && `to step ${run.step.toLocaleString("en")}`],
    ["workers", run.workers.length, run.restarts ? plural(run.restarts, "restart") : hosts.length > 1 ? `on ${hosts.length} hosts` : hosts[0]],
  );
}

const namesIn = (rows, field) => unique(rows.flatMap((row) => [...row[field].keys()]));
const parameterColumns = (rows) => namesIn(rows, "params").map((name) => parameterColumn(name, rows, (row) => row.params.get(name)));
const metricColumns = (rows) => mainMetricsFirst(namesIn(rows, "metrics")).map((name) => ({ name, isMetric: true, value: (row) => row.metrics.get(name) }));

function runsTable(runs, columns, filter) {
  return filteredTable("runs", columns, runs.map((run) => run.row), filter, { onPick: (row) => openPanel("run", row.name), onPoint: (row) => pickOut(row?.name) });
}

// The arguments that tell the runs apart, and their last metrics.
function runColumns(runs, hidden) {
  const rows = runs.map((run) => run.row), names = runs.map((run) => run.name), params = parameterColumns(rows);
  const tick = ({ run }) => {
    const onchange = ({ target }) => (hidden[target.checked ? "delete" : "add"](run.name), redraw());
    const box = keyed(`shown ${run.name}`, el("input", { type: "checkbox", ariaLabel: run.name, checked: !hidden.has(run.name), onchange }));
    return toned(el("span.name", {}, box, shortened(run.name, 36, names)), run.colour);
  };
  const settings = [["target", ({ run }) => run.target], ["workers", ({ run }) => run.workers.length], ["strategy", ({ run }) => run.strategy], ["tags", (row) => row.tags.join(", ")]]
    .filter(([name]) => !params.some((param) => param.name === name)).map(([name, value]) => ({ ...parameterColumn(name, rows, value), key: name === "tags" ? "tag" : null }));
  return [
    { name: "run", value: (row) => row.name, title: (row) => row.name, show: tick },
    { name: "status", value: (row) => row.status, show: (row) => badge(row.status) },
    ...[...params, ...settings].filter((column) => column.differs),
    ...metricColumns(rows),
    ...(runs.some((run) => run.score !== null) ? [{ name: "result", value: ({ run }) => run.score }] : []),
    { name: "ran for", key: "seconds", value: (row) => row.seconds, show: ({ run }) => run.took },
  ];
}

// The ways to group these runs: for each an id, a label for the menu, and the name of a run's group.
function groupings(runs, groupBy) {
  const params = parameterColumns(runs.map((run) => run.row)).filter((param) => param.differs);
  const pair = (param, run) => `${param.name}=${param.value(run.row) === undefined ? "none" : param.show(run.row)}`;
  const seedsOf = (run) => params.filter((param) => SEED.test(param.name)).map((param) => param.show(run.row)).join("");
  const setups = [(run) => run.target, (run) => run.action, (run) => plural(run.workers.length, "worker")].filter((read) => unique(runs.map(read)).length > 1);
  const others = (run) => params.filter((param) => !SEED.test(param.name) && param.value(run.row) !== undefined).map((param) => pair(param, run));
  const alike = grouped(runs.filter(seedsOf), (run) => [...setups.map((read) => read(run)), ...others(run)].filter(Boolean).join(" ") || "all seeds");
  const seedGroups = new Map([...alike].filter(([, own]) => unique(own.map(seedsOf)).length > 1).flatMap(([name, own]) => own.map((run) => [run, name])));
  return [
    groupBy.length > 0 && ["given", groupBy.join(", "), (run) => run.group],
    seedGroups.size > 0 && ["seeds", "all but the seed", (run) => seedGroups.get(run) ?? run.name],
    ["none", "nothing", null],
    ...params.filter((param) => param.name !== groupBy.join() && grouped(runs, (run) => pair(param, run)).size < runs.length).map((param) => [`param ${param.name}`, param.name, (run) => pair(param, run)]),
  ].filter(Boolean);
}

// As in `hostler ls`, a run that ended early would spoil its group's mean. It keeps a line of its own.
function withoutUnfinished([id, label, groupOf]) {
  return [id, label, groupOf && ((run) => (run.countsInMeans ? groupOf(run) : run.name))];
}

function metricsSection(runs, shownRuns, ways, [grouping, , groupOf]) {
  const names = mainMetricsFirst(unique(runs.flatMap((run) => [...run.curves.keys()])));
  if (!names.length) return section("Metrics", null, card(null, null, note("Nothing was logged. hostler.log(step=step, loss=loss) draws a curve here.")));
  const settings = remembered("metrics", { byTime: false, log: false, smoothing: 0 });

  function seriesOf() {
    if (!groupOf) return shownRuns().map((run) => ({ name: run.name, colour: run.colour, members: [run.curves] }));
    return [...grouped(shownRuns(), groupOf)].map(([name, own]) => ({ name: name === own[0].name ? name : `${name} (${own.length})`, colour: own[0].colour, runs: own.map((run) => run.name), members: own.map((run) => run.curves) }));
  }

  const shared = families(names), node = grid(shared.map(([title, own]) => metricCard("metric", title, own, seriesOf, settings, shared.length < 3 ? 320 : 240, runs.length === 1)));
  const set = (changes) => (Object.assign(settings, changes), redrawWithin(node));
  const find = () => shared.forEach(([, own], index) => (node.children[index].hidden = !own.some(isSought)));
  const controls = [
    metricSearch(names, find),
    ways.length > 1 && menu("Group by", ways, grouping, (id) => (view.set("grouping", id), render())),
    el("label", {}, "Smoothing", keyed("smoothing", el("input", { type: "range", min: 0, max: 0.98, step: 0.02, value: settings.smoothing, oninput: ({ target }) => set({ smoothing: Number(target.value) }) }))),
    toggle("By time", "metrics", "byTime"),
    toggle("Log scale", "metrics", "log"),
  ];
  find();
  if (shared.length === 4) node.style.setProperty("--least", "480px");
  return section("Metrics", controls, node);
}

function pictureCard({ name, url }) {
  return card(name, null, el("button.picture", { title: "Enlarge", onclick: () => openPanel("picture", name) }, el("img", { src: url, alt: name })));
}

function runPanel(run) {
  return run && [
    [run.name, badge(run.status)],
    run.failure && failureCard("Failure", run.failure),
    ...findingCards(run, false),
    ownCurves(`run ${run.name}`, run.curves),
    logCards("panel", run, true),
    run.lives.length > 0 && workersCard("panel", run, "Timeline"),
    repeatCards(run),
  ];
}

// A chart for each metric of one run or trial.
function ownCurves(key, curves) {
  const seriesOf = () => [{ members: [curves] }];
  return families(mainMetricsFirst(curves.keys())).map(([title, names]) => metricCard(key, title, names, seriesOf, { smoothing: 0 }, 200, true));
}

const valuesCard = (title, values, show) => values.size > 0 && card(title, null, definitions([...values].map(([name, value]) => [name, show(value)])));

function repeatCards(run) {
  const setup = definitions([...(run.resume ? [["to go on", run.resume]] : []), ...run.setup]);
  return grid(
    run.repeat ? commandCard("Command", run.repeat, setup) : card("Setup", null, setup),
    valuesCard("Arguments", run.row.params, spelled),
    valuesCard("Last values", new Map(run.metrics), String),
    run.result !== null && run.score === null && card("Result", null, el("pre", {}, run.result)),
  );
}
