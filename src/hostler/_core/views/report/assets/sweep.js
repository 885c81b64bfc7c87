// The page of a sweep.

const MOST_DOTS = 500, MOST_TASK_TILES = 6;

// Scores of different tasks are never on one axis. A sweep has a part for each task, or else one for all its trials.
function sweepPage(sweep) {
  const byNumber = prepareSweep(sweep), { trials, objectives, params, parts } = sweep;
  const best = sweep.across ? null : byNumber.get(parts[0].leaders[0]), goals = objectives.map(({ name, goal }) => `${goal} ${name}`).join(", ");
  const part = parts.find(({ task }) => task === view.get("task")) ?? parts[0], scoredParts = parts.filter((each) => each.scored.length);
  const onAxes = mostImportant(params, part.objectives[0], MOST_PARALLEL_AXES), axes = [...params.filter((param) => onAxes.includes(param)), ...part.objectives];
  const columns = trialColumns(sweep), allAxes = [...params, ...parts.flatMap((each) => each.objectives)];
  const filter = rowFilter("trials", trials, columns, "trial", "lr < 0.01 and status = succeeded", (range, trial) => isInRange(allAxes, range, trial));
  const taskMenu = sweep.across && menu(sweep.across, parts.map(({ task }) => [task, task]), part.task, (task) => (view.set("task", task), render()));
  panelContents.set("trial", (id) => trialPanel(sweep, trials.find((trial) => trial.id === id)));
  return [
    pageHeader(sweep.name, sweep.status, el("code", {}, sweep.target), goals, sweep.across && `for each ${sweep.across}`, dated(sweep.created), sweep.reason && `stopped by ${sweep.reason}`),
    sweepTiles(sweep, best),
    parts.some(({ points }) => points?.length) && section("Points", null, stack(
      sweep.ranks.length > 0 && params.length > 0 && ranksCard(sweep, byNumber),
      parts.filter(({ points }) => points.length).map((each) => pointsCards(each, params, byNumber)),
    )),
    scoredParts.length > 0 && section("Progress", null, stack(scoredParts.map((each) => progressCards(each, sweep, byNumber)))),
    part.trials.length > 0 && params.length > 0 && section("Parameters", taskMenu, stack(
      part.scored.length > 0 && part.objectives.map((objective) => slices(params, objective, part.scored)),
      parallelCard(axes, [...bestFirst(part.scored, part.objectives[0]), ...part.trials.filter((trial) => !trial.values)], filter),
    )),
    trials.length > 0 && section("Trials", [note("Click one for its curves and its log."), metricSearch(columns.filter((column) => column.isMetric))], trialsTable(sweep, columns, filter)),
    curvesSection(sweep, sweep.ranked.map((number) => byNumber.get(number)), filter),
    sweep.turns.length > 0 && section("Slots", null, slotsCard(sweep, byNumber)),
    sweep.findings.length > 0 && section("Findings", null, stack(findingCards(sweep, false))),
    failuresSection(sweep, byNumber),
    section("Repeat it", null, grid(
      sweep.repeat && commandCard(`Trial ${best.id}, as a run of its own`, sweep.repeat),
      sweep.further && commandCard("To train it further, with more epochs or steps", sweep.further),
      card("The sweep", null, definitions([...(sweep.resume ? [["to go on", sweep.resume]] : []), ...sweep.setup])),
    )),
  ];
}

// Gives parameters and objectives the functions that read them from a trial, and returns the trials by number.
function prepareSweep(sweep) {
  const leaders = new Set(sweep.parts.flatMap((part) => part.leaders));
  sweep.trials = sweep.trials.map((own, index) => Object.assign(new Trial(sweep, own, index), { isLeader: leaders.has(own.number) }));
  const byNumber = new Map(sweep.trials.map((trial) => [trial.number, trial]));
  for (const param of sweep.params) {
    param.id = `param ${param.name}`;
    param.value = (trial) => param.values[trial.index];
    param.exact = (trial) => (param.choices ? param.exactChoices[param.value(trial)] : param.value(trial));
    param.show = (trial) => brief(param.choices ? param.choices[param.value(trial)] : param.value(trial), 4);
  }
  sweep.allParams = sweep.params;
  sweep.params = sweep.params.filter((param) => !sweep.taskParams.includes(param.name));
  sweep.objectives.forEach((objective, index) => Object.assign(objective, { value: (trial) => trial.values?.[index] ?? null, sign: objective.goal === "maximize" ? -1 : 1 }));
  for (const part of sweep.parts) {
    part.trials = part.numbers.map((number) => Object.assign(byNumber.get(number), { part }));
    part.scored = part.trials.filter((trial) => trial.values);
    part.titled = (title) => (sweep.across ? `${title} on ${part.task}` : title);
    part.objectives = sweep.objectives.map((objective, index) => {
      const id = part.titled(`objective ${index}`), value = (trial) => (trial.part && trial.part !== part ? null : objective.value(trial));
      const settings = remembered(id, { log: wantsLog(part.trials.map(value)) });
      return { ...objective, id, value, part, importances: part.importances[index], get log() { return settings.log; } };
    });
  }
  return byNumber;
}

const bestFirst = (trials, { sign, value }) => [...trials].sort((a, b) => sign * (value(a) - value(b)));

// Without importances, those that vary come first.
function mostImportant(params, { importances }, most) {
  const shares = new Map(importances), weights = new Map(params.map((param) => [param, shares.get(param.name) ?? (new Set(param.values).size > 1 ? -1 : -2)]));
  return [...params].sort((a, b) => weights.get(b) - weights.get(a)).slice(0, most);
}

function sweepTiles({ trials, parts, across, took, slots, turns, seconds, params }, best) {
  const [{ objectives, leaders, points }] = parts;
  const count = (status) => trials.filter((trial) => trial.status === status).length;
  const others = unique(trials.map((trial) => trial.status)).filter((status) => status !== "succeeded");
  const isSingle = objectives.length === 1;
  const figure = () => (points?.[0].n > 1 ? [brief(points[0].means[0]), `the mean of ${plural(points[0].n, "seed")}`] : [brief(best.values[0]), `trial ${best.id}`]);
  const ofTask = ({ titled, points: [first], trials: own }) => first?.means && [
    titled(`best ${objectives[0].name}`), brief(first.means[0]), settingText(params, own.find((trial) => trial.isLeader)),
  ];
  return tiles(
    ...(across ? parts.slice(0, MOST_TASK_TILES).map(ofTask) : []),
    best && (isSingle ? [`best ${objectives[0].name}`, ...figure()] : ["Pareto front", leaders.length, "trials that none beats"]),
    ...(best && isSingle ? mostImportant(params, objectives[0], 4).map((param) => [param.name, param.show(best) || "none", "of the best"]) : []),
    ["trials", trials.length.toLocaleString("en"), others.map((status) => `${count(status)} ${status}`).join(", ") || "all succeeded"],
    ["ran for", took, slots.length > 0 && `${plural(slots.length, "slot")}, ${busy(turns, seconds * slots.length)} busy`],
  );
}

const MOST_DRAWN_POINTS = 30;

const settingText = (params, trial) => params.map((param) => `${param.name}=${param.show(trial) || "none"}`).join(" ");
const settingColumns = (params, trialOf) => params.map((param) => ({ name: param.name, value: (row) => param.value(trialOf(row)), show: (row) => param.show(trialOf(row)), left: Boolean(param.choices) }));

function ranksCard({ ranks, params }, byNumber) {
  const columns = [
    { name: "mean rank", value: (row) => row.rank, show: (row) => brief(row.rank, 3), left: true },
    ...settingColumns(params, (row) => byNumber.get(row.number)),
    { name: "note", value: (row) => row.note || null, left: true },
  ];
  return card("Over all tasks", note("1 is the best in every task"), table("ranks", columns, ranks));
}

// Each point's mean over its seeds, in the sweep's own order, which puts points with failed seeds last.
function pointsCards({ points, objectives, verdict, titled }, params, byNumber) {
  const rows = points.map((point, place) => ({ ...point, place: place + 1, trials: point.numbers.map((number) => byNumber.get(number)) }));
  const columns = [
    { name: "place", value: (row) => row.place, left: true },
    ...objectives.flatMap(({ name }, index) => [
      { name: `mean ${name}`, value: (row) => row.means?.[index] ?? null },
      { name: "95% interval", value: (row) => row.intervals[index]?.[0] ?? null, show: (row) => row.intervals[index]?.map((end) => brief(end)).join(" to ") ?? "" },
    ]),
    { name: "seeds", value: (row) => row.n },
    ...("fromBaseline" in rows[0] ? [{ name: "from the baseline", value: (row) => parseFloat(row.fromBaseline), show: (row) => row.fromBaseline }] : []),
    ...settingColumns(params, (row) => row.trials[0]),
    { name: "note", value: (row) => row.note || null, left: true },
  ];
  const drawn = rows.filter((row) => row.means).slice(0, MOST_DRAWN_POINTS);
  const cards = drawn.length ? objectives.map(({ name }, index) => card(titled(`Mean ${name}`), note("with its 95% interval, and each seed"), chart(titled(`points ${index}`), 260, () => {
    const seeds = drawn.flatMap((row) => row.trials.filter((trial) => trial.values).map((trial) => [row.place, trial]));
    const halves = drawn.map((row) => (row.intervals[index] ? row.intervals[index][1] - row.means[index] : 0));
    return [
      [
        { type: "scatter", mode: "markers", x: seeds.map(([place]) => place + 0.15), y: seeds.map(([, trial]) => trial.values[index]), text: seeds.map(([, trial]) => trial.label), hovertemplate: "%{text}<extra></extra>", marker: { size: 5, opacity: 0.45, color: colour("accent") } },
        { type: "scatter", mode: "markers", x: drawn.map((row) => row.place), y: drawn.map((row) => row.means[index]), hoverinfo: "y", error_y: { array: halves, color: colour("ink"), thickness: 1.2 }, marker: { size: 9, color: drawn.map((row) => colour(row.trials.some((trial) => trial.isLeader) ? "best" : "accent")) } },
      ],
      { xaxis: { name: "place", showgrid: false, dtick: 1 }, yaxis: { name } },
    ];
  }))) : [];
  return stack(cards, card(titled("Points"), null, verdict && el("p", {}, verdict), table(titled("points"), columns, rows, { sortBy: 0, isLeader: (row) => row.trials.some((trial) => trial.isLeader) })));
}

const busy = (turns, seconds) => `${Math.round(Math.min(100 * turns.reduce((sum, [, , began, ended]) => sum + ended - began, 0) / (seconds || 1), 100))}%`;

// The trials as dots, and over them those that lead. They come best first. Of many, a sample of those in view is drawn.
function dots(trials, x, y, zoom) {
  const trace = (own, marker) => ({
    type: "scatter", mode: "markers", x: own.map(x), y: own.map(y), text: own.map((trial) => trial.label), customdata: own.map((trial) => trial.id), marker, hovertemplate: "%{text}<extra></extra>",
  });
  const others = trials.filter((trial) => !trial.isLeader);
  const visible = others.length > MOST_DOTS ? others.filter((trial) => isWithin(zoom.x, x(trial)) && isWithin(zoom.y, y(trial))) : others;
  const drawn = sample(visible, MOST_DOTS), isCrowded = drawn.length > 300;
  const traces = [
    trace(drawn, { size: isCrowded ? 5 : 7, opacity: isCrowded ? 0.5 : 0.6, color: colour("accent") }),
    trace(trials.filter((trial) => trial.isLeader), { size: 10, color: colour("best"), line: { color: colour("card"), width: 1.5 } }),
  ];
  return [traces, { notes: [drawn.length < visible.length && `A sample of ${plural(visible.length + trials.length - others.length, "trial")}. Zoom in for more.`] }];
}

// The items that are better than all before them.
function records(items, value, sign) {
  const found = [];
  for (const item of items) if (!found.length || sign * (value(item) - value(found.at(-1))) < 0) found.push(item);
  return found;
}

function progressCards({ points, objectives, scored, trials }, { params, hasSeeds }, byNumber) {
  // With seeds, progress is that of the points which compete with the best, each at its last trial.
  const rivals = !hasSeeds ? scored : points.filter((point) => point.means && point.note === points[0].note).map(({ numbers, means }) => ({
    number: numbers.at(-1), values: means, label: `<b>the mean of trials ${numbers.map((number) => clipped(byNumber.get(number).id)).join(", ")}</b>`, isLeader: numbers.some((number) => byNumber.get(number).isLeader),
  })).sort((a, b) => a.number - b.number);
  return [
    objectives.length > 1 && grid(objectives.flatMap((a, index) => objectives.slice(index + 1).map((b) => paretoCard(a, b, rivals, objectives.length === 2)))),
    objectives.map((objective) => el(params.length ? "div.grid.wide-first" : "div.grid", {}, progressCard(objective, rivals, trials.at(-1)), params.length > 0 && importancesCard(objective))),
  ];
}

function progressCard(objective, scored, last) {
  const found = records(scored, objective.value, objective.sign), ranked = bestFirst(scored, objective);
  const node = chart(`progress ${objective.id}`, 260, (zoom) => {
    const [traces, caption] = dots(ranked, (trial) => trial.number, objective.value, zoom);
    const x = [...found, last].map((trial) => trial.number), y = found.length ? [...found, found.at(-1)].map(objective.value) : [];
    const line = { type: "scatter", mode: "lines", x, y, line: { shape: "hv", color: colour("best"), width: 2 }, hoverinfo: "skip", meta: { isAid: true } };
    return [[line, ...traces], { xaxis: { name: "trial", showgrid: false, nticks: 12 }, yaxis: { name: objective.name, log: objective.log } }, caption];
  }, opensTrial);
  return card(objective.part.titled("Best so far"), toggle("Log scale", objective.id, "log"), node);
}

function paretoCard(a, b, scored, isJoined) {
  const front = scored.filter((trial) => trial.isLeader).sort((one, other) => a.value(one) - a.value(other));
  return card("Pareto front", legend([["on the front", "var(--best)"], ["beaten", "var(--accent)"]]), chart(`front ${a.id} ${b.id}`, 320, (zoom) => {
    const [traces, caption] = dots(bestFirst(scored, a), a.value, b.value, zoom);
    const line = { type: "scatter", mode: "lines", x: front.map(a.value), y: front.map(b.value), line: { color: colour("best"), width: 1.2, shape: a.sign > 0 ? "hv" : "vh" }, hoverinfo: "skip", meta: { isAid: true } };
    return [[...(isJoined ? [line] : []), ...traces], { xaxis: { name: a.name, log: a.log }, yaxis: { name: b.name, log: b.log } }, caption];
  }, opensTrial));
}

function importancesCard({ id, name, importances, part }) {
  const shown = importances.slice(0, 10), title = part.titled("Importance"), { pointsLacking, pointsScored } = part;
  const why = pointsLacking ? `It takes ${pointsScored + pointsLacking} points with a score, and there ${pointsScored === 1 ? "is" : "are"} ${pointsScored}.` : "It cannot tell: no parameter's effect stands out from the noise.";
  if (!shown.length) return card(title, null, el("p.empty", {}, why));
  return card(title, note(`its share of the differences in ${name}`), chart(`importance ${id}`, 240, () => [
    [{
      type: "bar", orientation: "h", width: 0.5, y: shown.map((_, index) => index), x: shown.map(([, share]) => share), hoverinfo: "skip", cliponaxis: false,
      marker: { color: colour("accent"), cornerradius: 3 }, texttemplate: "%{x:.0%}", textposition: "outside",
    }],
    {
      xaxis: { visible: false, range: [0, shown[0][1] * 1.18], fixedrange: true },
      yaxis: { ...namedTicks(shown.map(([own]) => own)), range: [Math.max(shown.length, 4) - 0.5, -0.5], showgrid: false, fixedrange: true, tickfont: { size: 12, color: colour("ink") } },
    },
    { notes: ["A parameter is left out if its effect cannot be told from noise."] },
  ]));
}

function slices(params, objective, scored) {
  const ranked = bestFirst(scored, objective);
  const cards = params.map((param) => card(param.name, note(objective.part.titled(`against ${objective.name}`)), chart(`slice ${param.id} ${objective.id}`, 220, (zoom) => {
    // Choices are spread sideways, by a fixed rule, so that their dots do not hide each other.
    const x = (trial) => param.value(trial) + (param.choices ? (((trial.number * 0.618034) % 1) - 0.5) * 0.4 : 0);
    const xaxis = param.choices ? { ...namedTicks(param.choices), range: [-0.6, param.choices.length - 0.4] } : param.log ? { log: true } : wholeTicks(param.values);
    const [traces, caption] = dots(ranked.filter((trial) => param.value(trial) !== null), x, objective.value, zoom);
    return [traces, { xaxis: { showgrid: false, ...xaxis }, yaxis: { log: objective.log } }, caption];
  }, opensTrial)));
  const node = grid(cards);
  node.style.setProperty("--least", params.length % 3 ? "290px" : "380px");
  return node;
}

function slotsCard({ slots, turns, seconds }, byNumber) {
  const rows = slots.map(([slot, place]) => `${slot}: ${place.slice(0, 28)}, ${busy(turns.filter((turn) => turn[1] === slot), seconds)} busy`);
  const rowOf = new Map(slots.map(([slot], row) => [slot, row]));
  const spans = turns.map(([number, slot, began, ended, status]) => ({ row: rowOf.get(slot), began, ended, status, name: byNumber.get(number)?.id, label: () => byNumber.get(number)?.label }));
  return card("Trials in each slot", statusLegend(spans.map((span) => span.status)), timeline("slots", rows, spans, undefined, opensTrial));
}
