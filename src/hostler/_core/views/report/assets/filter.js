// The filter beside a table: an expression as for `hostler ls --where`, and the ranges dragged in parallel coordinates.

// A range is `{name, label, ...}`, and `isInRange` says whether a row lies in one. `listeners` get the rows that match.
function rowFilter(key, rows, columns, noun, example, isInRange = null) {
  // A column may name the `key` that its heading stands for.
  const headings = new Map(columns.filter((column) => !OWN_KEYS.includes(column.name)).map((column) => [column.name, column.key ?? column.value]));
  const state = remembered(`filter ${key}`, { text: "", applied: "", ranges: [] });
  const input = keyed(`filter ${key}`, el("input", { type: "search", ariaLabel: `Filter the ${noun}s`, placeholder: example, value: state.text, spellcheck: false }));
  const problem = el("p.problem", { role: "alert" }), chips = el("span.chips"), count = el("span.note.count");
  const clear = el("button", { onclick: () => ((input.value = state.text = ""), filter.setRanges([])) }, "Clear");
  const filter = {
    state, rows, listeners: [],
    node: el("div.filter", {}, input, chips, count, clear, problem),
    setRanges: (ranges) => ((state.ranges = ranges), changed()),
  };

  function compiled(text) {
    try {
      return [text.trim() ? compileExpression(text, rows, headings) : () => true, ""];
    } catch (error) {
      if (!(error instanceof ExpressionError)) throw error;
      return [null, error.message];
    }
  }

  function apply() {
    let [matches, message] = compiled(state.text);
    // An expression is wrong for most of the time that it is being typed, so the last good one stays in force.
    if (matches) state.applied = state.text;
    else matches = compiled(state.applied)[0] ?? (() => true);
    filter.rows = rows.filter((row) => matches(row) && state.ranges.every((range) => isInRange(range, row)));
    problem.textContent = message && `${message}${state.applied.trim() && ` (still filtered by ${state.applied})`}`;
    input.ariaInvalid = String(Boolean(message));
    const chip = (range) => el("button.chip", { title: "Remove this range", onclick: () => filter.setRanges(state.ranges.filter((each) => each !== range)) }, `${range.label} ×`);
    chips.replaceChildren(...state.ranges.map(chip));
    clear.hidden = !state.text && !state.ranges.length;
    count.textContent = `${clear.hidden ? "" : `${filter.rows.length.toLocaleString("en")} of `}${plural(rows.length, noun)}`;
    if (isPrinting() && state.applied.trim()) count.textContent += `, where ${state.applied}`;
  }

  function changed() {
    apply();
    for (const listener of filter.listeners) listener(filter.rows);
  }

  input.oninput = () => ((state.text = input.value), changed());
  apply();
  return filter;
}

function filteredTable(key, columns, rows, filter, options) {
  const state = view.get(`table ${key}`), page = state?.page ?? 0, list = table(key, columns, rows, options);
  if (filter.rows.length < rows.length) list.showRows(filter.rows, page);
  filter.listeners.push((chosen) => list.showRows(chosen, 0));
  return card(null, null, filter.node, list);
}

const isSought = (name) => name.toLowerCase().includes((view.get("sought metric") ?? "").toLowerCase());

// A box that narrows the page's metrics, in its tables and in whatever `onChange` hides. A few need none.
function metricSearch(names, onChange = () => {}) {
  const oninput = ({ target }) => {
    view.set("sought metric", target.value);
    for (const each of document.querySelectorAll(".table")) each.redraw();
    onChange();
  };
  return names.length > 6 && keyed("find a metric", el("input", { type: "search", placeholder: "Find a metric", value: view.get("sought metric") ?? "", oninput }));
}
