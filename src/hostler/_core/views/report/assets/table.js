// A table that sorts, and holds one page of its rows in the document.

const PRINTED_ROWS = 300, PRINTED_LETTERS = 100;

const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(spelled(a), spelled(b)));
const isMissing = (value) => value === null || value === undefined || Number.isNaN(value);

// A column has a `name`, the `value` of a row to sort by, and may `show` it otherwise. `onPick` is given a clicked row,
// and `onPoint` the one that is pointed at. A column that `isMetric` is hidden while another metric is sought.
function table(key, columns, rows, { sortBy = null, descending = false, isLeader = () => false, onPick = null, onPoint = null, pageSize = 15 } = {}) {
  const sheet = keyed(`table ${key}`, el("div.scroll")), pager = el("div.pager"), names = columns.map((column) => column.name);
  const shownOf = (column, row) => (column.show ? column.show(row) : brief(column.value(row)));
  const kinds = columns.map((column) => (!column.left && rows.some((row) => typeof column.value(row) === "number") ? ".number" : ""));
  // Columns are remembered by name, since newer data may add some. A parameter and a metric may share a name.
  const ids = columns.map(({ name }, index) => `${name} ${columns.slice(0, index).filter((other) => other.name === name).length}`);
  const state = remembered(`table ${key}`, { sortBy: ids[sortBy], descending, page: 0 });

  function sorted() {
    const column = columns[ids.indexOf(state.sortBy)], sign = state.descending ? -1 : 1;
    if (!column) return rows;
    const order = ([a], [b]) => (isMissing(a) || isMissing(b) ? isMissing(a) - isMissing(b) : compare(a, b) * sign);
    return rows.map((row) => [column.value(row), row]).sort(order).map(([, row]) => row);
  }

  function heading(index) {
    const column = columns[index], isSorted = state.sortBy === ids[index];
    const onclick = () => {
      Object.assign(state, { sortBy: ids[index], descending: isSorted && !state.descending, page: 0 });
      draw();
    };
    const cell = el(`th${kinds[index]}`, { title: column.name }, el("button", { onclick }, shortened(column.name, 36, names)));
    if (isSorted) cell.setAttribute("aria-sort", state.descending ? "descending" : "ascending");
    return cell;
  }

  function line(row, indices) {
    const cells = indices.map((index) => {
      const column = columns[index], shown = shownOf(column, row);
      return el(`td${kinds[index]}`, { title: column.title?.(row) ?? (typeof shown === "string" ? shown : "") }, shown);
    });
    const node = el(isLeader(row) ? "tr.leader" : "tr", onPoint && { onpointerenter: () => onPoint(row), onpointerleave: () => onPoint() }, cells);
    if (!onPick) return node;
    const pick = (event) => event.target.matches("input") || onPick(row);
    return Object.assign(node, { tabIndex: 0, onclick: pick, onkeydown: (event) => event.key === "Enter" && pick(event) });
  }

  // Paper does not scroll, so a wide table is printed as several, which all begin with its first column.
  function forPaper([first, ...others], page) {
    const letters = (index) => 3 + Math.min(extent([names[index].length, ...page.map((row) => el("td", {}, shownOf(columns[index], row)).textContent.length)])[1], 36);
    const parts = [[first]];
    let used = letters(first);
    for (const index of others) {
      if ((used += letters(index)) > PRINTED_LETTERS) parts.push([first]), (used = letters(first) + letters(index));
      parts.at(-1).push(index);
    }
    return parts;
  }

  function draw() {
    state.page = Math.max(Math.min(state.page, Math.ceil(rows.length / pageSize) - 1), 0);
    const [start, size] = isPrinting() ? [0, PRINTED_ROWS] : [state.page * pageSize, pageSize], end = Math.min(start + size, rows.length);
    const turn = (label, by, disabled) => el("button", { disabled, onclick: () => ((state.page += by), draw()) }, label);
    const page = sorted().slice(start, end), shown = [...columns.keys()].filter((index) => !columns[index].isMetric || isSought(names[index]));
    const part = (indices) => el("table", {}, el("thead", {}, el("tr", {}, indices.map(heading))), el("tbody", {}, page.map((row) => line(row, indices))));
    sheet.replaceChildren(...(isPrinting() ? forPaper(shown, page) : [shown]).map(part));
    const place = note(rows.length ? `${start + 1} to ${end} of ${rows.length.toLocaleString("en")}` : "Nothing matches.");
    const fits = rows.length && rows.length <= size;
    pager.replaceChildren(...(fits ? [] : [place, turn("Previous", -1, !state.page), turn("Next", 1, end === rows.length)]));
  }

  draw();
  const node = el("div.table", { redraw: draw }, sheet, pager);
  node.showRows = (chosen, page = state.page) => {
    [rows, state.page] = [chosen, page];
    draw();
  };
  return node;
}

// A column of a parameter. Long values lose the start that they share, so that the part which differs is in view.
function parameterColumn(name, rows, value) {
  const texts = unique(rows.map(value).filter((each) => each !== undefined).map(spelled));
  let shared = 0;
  if (texts.length > 1 && texts.some((text) => text.length > 36)) {
    while (texts.every((text) => shared < text.length && text[shared] === texts[0][shared])) shared++;
  }
  const isRounded = new Set(rows.map(value).filter((each) => each !== undefined).map((each) => (typeof each === "number" ? brief(each) : spelled(each)))).size === texts.length;
  const show = (row) => {
    if (typeof value(row) === "number" && isRounded) return brief(value(row));
    return shared > 12 && value(row) !== undefined ? `…${spelled(value(row)).slice(shared - 10)}` : spelled(value(row));
  };
  return { name, value, show, title: (row) => spelled(value(row)), differs: unique(rows.map((row) => value(row) === undefined)).length > 1 || texts.length > 1 };
}
