// What differs between two runs, as `hostler diff` finds it.

const VALUE_PARTS = [["params", "Arguments"], ["options", "Options"], ["metrics", "Metrics"], ["packages", "Packages"], ["environment", "Environment"], ["data", "Data"]];
const FILE_PARTS = [["configs", "Config"], ["code", "Code"]];

const differingParts = (diff) => [...FILE_PARTS, ...VALUE_PARTS].filter(([part]) => diff[part].length).map(([, title]) => title.toLowerCase());
const pairId = ({ a, b }) => JSON.stringify([a, b]);

// `diffs` has every pair of runs. It opens on one whose code differs, since nothing else on the page shows that.
function differencesSection(diffs) {
  if (!diffs.length) return null;
  const chosen = diffs.find((diff) => pairId(diff) === view.get("diff")) ?? diffs.find((diff) => diff.code.length) ?? diffs.find((diff) => diff.configs.length) ?? diffs[0];
  const values = VALUE_PARTS.filter(([part]) => chosen[part].length).map(([part, title]) => {
    // A metric is rounded, unless that would hide the difference.
    const text = (row, key) => (part === "metrics" && brief(row.a, 6) !== brief(row.b, 6) ? brief(row[key], 6) : spelled(row[key]));
    const side = (key) => ({ name: chosen[key], value: (row) => row[key], left: true, show: (row) => el("span.wrapped", {}, key in row ? text(row, key) : note("not there")) });
    return card(title, null, table(`diff ${part}`, [{ name: "name", value: (row) => row.name }, side("a"), side("b")], chosen[part], { pageSize: 50 }));
  });
  const files = FILE_PARTS.flatMap(([part, title]) => chosen[part].map(({ path, diff }, index) => folded(`diff ${path}`, index < 3, [`${title}: `, path], diffText(path, diff))));
  const same = [...VALUE_PARTS, ...FILE_PARTS].filter(([part]) => !chosen[part].length).map(([, title]) => title.toLowerCase());
  return section("Differences", null, stack(diffs.length > 1 && pairsCard(diffs, chosen), values.length > 0 && grid(values), files, same.length > 0 && note(`No difference between ${chosen.a} and ${chosen.b} in: ${same.join(", ")}.`)));
}

function pairsCard(diffs, chosen) {
  const button = (diff) => diff && keyed(`pair ${pairId(diff)}`, el("button.pair", {
    ariaLabel: `Compare ${diff.a} and ${diff.b}`, ariaPressed: String(diff === chosen), onclick: () => (view.set("diff", pairId(diff)), render()),
  }, differingParts(diff).join(", ") || "nothing"));
  const columns = unique(diffs.map((diff) => diff.b)).map((b) => ({ name: b, value: () => null, show: (a) => button(diffs.find((diff) => diff.a === a && diff.b === b)) }));
  return card("What differs", note("Click a pair."), table("pairs", [{ name: "run", value: (a) => a }, ...columns], unique(diffs.map((diff) => diff.a))));
}

function diffText(path, diff) {
  const kindOf = (line, index) => (line.startsWith("@@") || (index < 2 && /^(---|\+\+\+) /.test(line)) ? ".hunk" : line.startsWith("+") ? ".added" : line.startsWith("-") ? ".removed" : "");
  return keyed(`diff ${path}`, el("pre.diff", {}, diff.replace(/\n$/, "").split("\n").map((line, index) => el(`span${kindOf(line, index)}`, {}, `${line}\n`))));
}
