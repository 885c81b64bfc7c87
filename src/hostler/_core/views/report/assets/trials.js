// A sweep's trials one by one: their table, their learning curves, their failures, and the panel of one.

const MOST_LEARNING_CURVES = 300, MOST_BANDS = 10, MOST_FAILURE_KINDS = 12;

const opensTrial = { plotly_click: ({ points: [point] }) => typeof point?.customdata === "string" && openPanel("trial", point.customdata) };

// A trial of the data, with the fields that filter expressions read. What only some trials need is made on demand.
class Trial {
  #label; #params;

  constructor(sweep, own, index) {
    Object.assign(this, own, { sweep, index, id: own.from ?? String(own.number).padStart(4, "0"), tags: own.tags ?? [], metrics: metricsOf(own.metrics), curves: own.curves && new Map(own.curves) });
    this.name = own.from ?? `${sweep.name}/${this.id}`;
    this.result = own.values?.length === 1 ? own.values[0] : own.values;
  }

  get params() {
    if (this.#params) return this.#params;
    const swept = this.sweep.allParams.filter((param) => param.value(this) !== null).map((param) => [param.name, param.exact(this)]);
    return (this.#params = new Map([...swept, ...this.sweep.fixed, ...(this.seed === null ? [] : [["seed", this.seed]])]));
  }

  get label() {
    if (this.#label) return this.#label;
    const { objectives, allParams: params } = this.sweep;
    const pairs = [...objectives.map((each) => [each.name, brief(each.value(this))]), ...params.slice(0, 12).map((each) => [each.name, each.show(this)])];
    const title = `<b>trial ${clipped(this.id, 40)}</b>${this.status === "succeeded" ? "" : `, ${this.status}`}`;
    const line = ([name, text]) => `${clipped(name, 24, pairs.map(([other]) => other))}: ${clipped(text, 40, params.find((each) => each.name === name)?.choices)}`;
    return (this.#label = [title, ...pairs.filter(([, text]) => text).map(line)].join("<br>"));
  }
}

function trialColumns({ trials, objectives, allParams: params }) {
  // A filter reads a metric's last value. Where a score is not that, each has a column, and the filter's has the plain name.
  const isLastValue = ({ name, value }) => trials.every((trial) => !trial.metrics.has(name) || trial.metrics.get(name) === value(trial) || trial.notFinite);
  const scoreColumn = (each) => ({ name: isLastValue(each) ? each.name : `result (${each.name})`, value: each.value, show: (trial) => brief(each.value(trial) ?? trial.notFinite) });
  return [
    { name: "trial", value: (trial) => trial.number, show: (trial) => trial.id, left: true },
    { name: "status", value: (trial) => trial.status, show: (trial) => badge(trial.status) },
    ...objectives.map(scoreColumn),
    ...params.map((param) => ({ ...param, left: Boolean(param.choices) })),
    ...(trials.some((trial) => trial.seed !== null) ? [{ name: "seed", value: (trial) => trial.seed }] : []),
    ...metricColumns(trials).filter(({ name }) => !objectives.some((objective) => objective.name === name && isLastValue(objective))),
    { name: "time", key: "seconds", value: (trial) => trial.seconds, show: (trial) => duration(trial.seconds) },
    ...(trials.some((trial) => trial.note) ? [{ name: "note", value: (trial) => trial.note || null }] : []),
  ];
}

function trialsTable({ trials, objectives, across }, columns, filter) {
  const options = { sortBy: across ? 0 : 2, descending: !across && objectives[0].sign < 0, isLeader: (trial) => trial.isLeader, onPick: (trial) => openPanel("trial", trial.id) };
  return filteredTable("trials", columns, trials, filter, options);
}

function trialPanel(sweep, trial) {
  if (!trial) return null;
  const [step, value] = trial.curve ?? [], own = trial.curves ?? new Map(step ? [[sweep.followed, { step, value, gaps: [] }]] : []);
  const scores = sweep.objectives.filter((objective) => objective.value(trial) !== null).map((objective) => [objective.name, brief(objective.value(trial), 8)]);
  return [
    [`Trial ${trial.id}`, badge(trial.status)],
    trial.status === "failed" && failureCard("Failure", sweep.tracebacks[trial.traceback] ?? trial.note),
    card(null, null, definitions([...scores, ...(trial.status === "pruned" ? [["pruned with", trial.note]] : []), ["time", duration(trial.seconds)]])),
    valuesCard("Parameters", trial.params, spelled),
    ownCurves(`trial ${trial.id}`, own),
    valuesCard("Last values", trial.metrics, brief),
    card("Log", note(trial.log ? "its end" : "nothing was printed"), trial.log && logText(`trial ${trial.id}`, trial.log)),
    commandCard(trial.curves ? "Its own report" : "Its own report, with every curve", `${sweep.reportCommand} ${trial.name}`),
  ];
}

// `ranked` has all trials, best first.
function curvesSection(sweep, ranked, filter) {
  const names = unique([...(ranked.some((trial) => trial.curve) ? [sweep.followed] : []), ...mainMetricsFirst(unique(ranked.flatMap((trial) => [...(trial.curves?.keys() ?? [])])))]);
  if (!names.length) return null;
  const settings = remembered("curves", { log: wantsLog(sample(ranked, MOST_LEARNING_CURVES).flatMap((trial) => trial.curve?.[1] ?? [])), grouping: null, metric: null, byTime: false });
  const metric = names.includes(settings.metric) ? settings.metric : names[0];
  const ways = [
    sweep.hasSeeds && ["seeds", "all but the seed", (trial) => trial.point, (trial) => settingText(sweep.params, trial) || "all seeds"],
    ["none", "nothing", null],
    ...sweep.params.filter((param) => new Set(param.values).size <= Math.min(MOST_BANDS, ranked.length - 1)).map((param) => [`param ${param.name}`, param.name, param.value, (trial) => settingText([param], trial)]),
  ].filter(Boolean);
  const way = () => ways.find(([id]) => id === settings.grouping) ?? ways[0];

  // The objective's curve comes from the sweep's journal, and so every trial has it. The others are of the trials that were read.
  function curveOf(trial, size) {
    if (metric === sweep.followed && !settings.byTime && trial.curve) return trial.curve;
    const own = trial.curves?.get(metric);
    return own?.value.length ? [settings.byTime ? own.time.map((time) => time / size) : own.step, own.value] : null;
  }

  function figure(part) {
    const [unit, size] = settings.byTime ? timeUnit(extent(part.trials.map((trial) => trial.curves?.get(metric)?.time.at(-1)))[1]) : ["step", 1];
    const chosen = new Set(filter.rows.filter((trial) => trial.part === part)), [, , groupOf, nameOf] = way();
    const curves = new Map(ranked.filter((trial) => chosen.has(trial)).map((trial) => [trial, curveOf(trial, size)]).filter(([, curve]) => curve));
    // A group has the same colour in every task.
    const order = groupOf && unique(ranked.map(groupOf)), place = ` at ${placeText(unit, settings.byTime)}`;
    const [traces, keys, notes] = groupOf ? trialBands(curves, groupOf, nameOf, order, place) : trialLines(curves, sweep.objectives.length > 1);
    const missing = chosen.size - curves.size;
    notes.unshift(chosen.size < part.trials.length && `Filtered to ${plural(chosen.size, "trial")}.`, missing > 0 && `${plural(missing, "trial")} without this curve in this report.`);
    return [traces, { xaxis: { name: unit, showgrid: false, nticks: 12 }, yaxis: { log: settings.log } }, { keys, notes: [notes.filter(Boolean).join(" ")] }];
  }

  const node = grid(sweep.parts.map((part) => card(part.titled(metric), null, chart(part.titled(`learning curves ${metric}`), 340, () => figure(part), opensTrial))));
  filter.listeners.push(() => redrawWithin(node));
  const controls = [
    names.length > 1 && menu("Metric", names.map((name) => [name, name]), metric, (name) => ((settings.metric = name), render())),
    ways.length > 1 && menu("Group by", ways, way()[0], (grouping) => ((settings.grouping = grouping), redrawWithin(node))),
    toggle("By time", "curves", "byTime", () => redrawWithin(node)),
    toggle("Log scale", "curves", "log", () => redrawWithin(node)),
  ];
  return section("Learning curves", controls, node);
}

// `curves` has each trial's x and y, best first.
function trialLines(curves, hasFront) {
  const trials = [...curves.keys()], drawn = sample(trials, MOST_LEARNING_CURVES), names = { best: hasFront ? "on the front" : "best", pruned: "pruned at ×" };
  const kinds = [...grouped(drawn, (trial) => (trial.isLeader ? "best" : trial.status))].sort(([a], [b]) => (a === "best") - (b === "best"));
  const tone = (kind) => colour(kind === "succeeded" ? "accent" : kind);
  const traces = kinds.flatMap(([kind, own]) => {
    const lines = own.map((trial) => [...curves.get(trial), trial.label, trial.id]), color = tone(kind), isCut = kind === "pruned" || kind === "failed";
    const ends = lines.filter(([x]) => isCut || x.length === 1).map(([x, y, ...rest]) => [x.slice(-1), y.slice(-1), ...rest]);
    return [
      bundle(lines, { name: kind, meta: { names: [names[kind] ?? kind] }, line: { color, width: kind === "best" ? 2.5 : 1 }, opacity: kind === "best" ? 1 : 0.4 }),
      bundle(ends, { name: `${kind} ends`, mode: "markers", meta: { isAid: true }, marker: { color, size: 7, symbol: isCut ? "x" : "circle" } }),
    ];
  });
  return [traces, kinds.map(([kind]) => [names[kind] ?? kind, tone(kind)]), [drawn.length < trials.length && `The best and an even sample: ${drawn.length} of ${plural(trials.length, "curve")}.`]];
}

function trialBands(curves, groupOf, nameOf, order, place) {
  const groups = grouped([...curves.keys()], groupOf), drawn = order.filter((key) => groups.has(key)).slice(0, MOST_BANDS);
  const lines = drawn.map((key, index) => {
    const own = groups.get(key), members = own.filter((trial) => trial.countsInMeans), others = own.filter((trial) => !trial.countsInMeans);
    const name = `${nameOf(own[0])} (${members.length}${others.length ? ` of ${own.length}` : ""})`;
    return { name, names: [name], place, tone: seriesColour(order.length > MOST_BANDS ? index : order.indexOf(key)), dash: "solid", members, others };
  });
  const labels = lines.map((line) => line.name), curvesOf = (trials) => trials.map((trial) => curves.get(trial));
  const traces = lines.flatMap((line) => bandTraces({ ...line, label: clipped(line.name, 40, labels) }, curvesOf(line.members), curvesOf(line.others)));
  return [traces, lines.map(({ name, tone }) => [name, tone]), [...bandNotes(traces), lines.length < groups.size && `These are the best ${lines.length} of ${plural(groups.size, "group")}.`]];
}

// A kind of failure is one type of error at one line. Each failed trial is counted once, under its own message.
function failuresSection(sweep, byNumber) {
  const kinds = sweep.failures.map(({ numbers, text }) => ({ text, trials: numbers.map((number) => byNumber.get(number)) }));
  const total = kinds.reduce((sum, kind) => sum + kind.trials.length, 0), rest = kinds.splice(MOST_FAILURE_KINDS);
  if (rest.length) kinds.push({ title: plural(rest.length, "other kind"), trials: rest.flatMap((kind) => kind.trials) });
  const cards = kinds.map(({ title, text, trials }) => {
    const messages = [...grouped(trials, (trial) => trial.note).values()].sort((a, b) => b.length - a.length), key = `failure ${title ? "others" : trials[0].id}`;
    const columns = [
      { name: "trials", value: (own) => own.length, left: true },
      { name: "message", value: (own) => own[0].note, show: (own) => el("span.wrapped", {}, own[0].note) },
      { name: "first in", value: (own) => own[0].id },
    ];
    const counts = note(`${plural(trials.length, "trial")}${messages.length > 1 ? `, ${messages.length} different messages` : ""}`);
    return folded(key, false, [title ?? messages[0][0].note, " ", counts], table(key, columns, messages, { onPick: (own) => openPanel("trial", own[0].id) }), text && el("pre", {}, text));
  });
  const own = sweep.failure && failureCard(sweep.name, sweep.failure);
  return Boolean(own || total) && section("Failures", total > 0 && note(`${plural(total, "trial")} failed.`), stack(own, cards));
}
