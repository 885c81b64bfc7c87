// The expressions of `hostler ls --where`, as `views/table/expressions.py` and `keys.py` read them.
// A row has `name`, `status`, `tags`, `created`, `seconds` and `result`, and Maps of its `params` and `metrics`.

const LONGEST_EXPRESSION = 2000, DEEPEST_EXPRESSION = 20;
const OWN_KEYS = ["name", "status", "tag", "created", "seconds", "result"];
const ORDERS = new Map([["<", (a, b) => a < b], ["<=", (a, b) => a <= b], [">", (a, b) => a > b], [">=", (a, b) => a >= b]]);

class ExpressionError extends Error {}

function refuse(message) {
  throw new ExpressionError(message);
}

// Returns a function that tells whether a row matches. The keys are those that some of `rows` have.
// `headings` has further keys, from a table's columns: for each, one of `OWN_KEYS` or a function of a row.
function compileExpression(text, rows, headings = new Map()) {
  if (text.length > LONGEST_EXPRESSION) refuse(`the expression is longer than ${LONGEST_EXPRESSION.toLocaleString("en")} characters: shorten it`);
  const tokens = expressionTokens(text), keys = keysOf(rows);
  const take = (kind, ...texts) => tokens[0]?.kind === kind && texts.includes(tokens[0].text.toLowerCase()) && tokens.shift().text.toLowerCase();
  const expect = (wanted) => refuse(`expected ${wanted} ${tokens.length ? `in place of "${tokens[0].text}"` : "at the end"}; write comparisons such as "lr < 0.01 and opt = adam"`);
  const operand = (wanted) => (tokens.length && tokens[0].kind !== "sign" ? tokens.shift() : expect(wanted));

  function alternatives(depth) {
    if (depth > DEEPEST_EXPRESSION) refuse(`the parentheses are more than ${DEEPEST_EXPRESSION} deep: use fewer`);
    const groups = [[term(depth)]];
    for (let joint; (joint = take("word", "and", "or")); ) {
      if (joint === "or") groups.push([]);
      groups.at(-1).push(term(depth));
    }
    return (row) => groups.some((group) => group.every((test) => test(row)));
  }

  function term(depth) {
    if (take("sign", "(")) {
      const inner = alternatives(depth + 1);
      return take("sign", ")") ? inner : expect('")"');
    }
    const key = operand("a key").text, sign = take("sign", "=", "==", "!=", ...ORDERS.keys()) || expect("one of = != < <= > >=");
    const value = operand("a value");
    const isHeading = headings.has(key) && !["params", "metrics"].some((field) => keys.includes(`${field}.${key}`));
    return comparisonTest(isHeading ? headings.get(key) : fullKey(key, keys), sign, value);
  }

  const matches = alternatives(0);
  return tokens.length ? expect('"and" or "or"') : matches;
}

function expressionTokens(text) {
  const pattern = /\s*(?:([()]|[=!<>]=?)|"([^"]*)"|'([^']*)'|([^\s()=!<>'"]+))/y, tokens = [], end = text.trimEnd().length;
  while (pattern.lastIndex < end) {
    const position = pattern.lastIndex;
    const [, sign, double, single, word] = pattern.exec(text) ?? refuse(`a quotation is not closed: ${text.slice(position).trim()}`);
    tokens.push({ kind: sign ? "sign" : word ? "word" : "quoted", text: sign ?? word ?? double ?? single });
  }
  return tokens;
}

function keysOf(rows) {
  const namesOf = (field) => {
    const names = new Set();
    for (const row of rows) for (const name of row[field].keys()) names.add(name);
    return [...names].map((name) => `${field}.${name}`);
  };
  return [...namesOf("params"), ...namesOf("metrics"), ...OWN_KEYS];
}

// A full key is one of `OWN_KEYS`, or begins with `params.` or `metrics.`.
function fullKey(key, keys) {
  if (keys.includes(key)) return key;
  const spellings = [key, `params.${key}`, `metrics.${key}`], loose = (text) => text.replaceAll("-", "_");
  let found = spellings.filter((each) => keys.includes(each));
  if (!found.length && key === "tags") return "tag";
  if (!found.length) found = keys.filter((each) => spellings.map(loose).includes(loose(each)));
  if (found.length === 2 && found[0].replace("params.", "metrics.") === found[1]) found.pop(); // A parameter wins a clash.
  if (found.length > 1) refuse(`"${key}" is ambiguous: write ${found.join(" or ")}`);
  if (found.length) return found[0];
  const names = [...new Set(keys.map((each) => each.replace(/^(params|metrics)\./, "")))], closest = closestName(key, [...names, ...keys]);
  return refuse(`no run here has a parameter or metric "${key}"; ${closest ? `did you mean ${closest}?` : `there are ${names.slice(0, 12).join(", ")}${names.length > 12 ? ", ..." : ""}`}`);
}

// The name that has the most letters in common with the word, in order, if they are alike enough.
function closestName(word, names) {
  const likeness = (a, b) => {
    let lengths = new Array(b.length + 1).fill(0);
    for (const letter of a) {
      const next = [0];
      for (let index = 0; index < b.length; index++) next.push(letter === b[index] ? lengths[index] + 1 : Math.max(lengths[index + 1], next[index]));
      lengths = next;
    }
    return (2 * lengths.at(-1)) / (a.length + b.length);
  };
  const [best] = names.map((name) => [likeness(word.toLowerCase(), name.toLowerCase()), name]).sort(([a], [b]) => b - a);
  return best[0] >= 0.6 ? best[1] : null;
}

function readerOf(key) {
  if (typeof key === "function") return (row) => key(row) ?? undefined;
  const dot = key.indexOf("."), [field, name] = [key.slice(0, dot), key.slice(dot + 1)];
  return (row) => (dot < 0 ? row[key] ?? undefined : row[field].get(name));
}

function comparisonTest(key, sign, { kind, text }) {
  const number = numberFor(key, text), valueOf = readerOf(key);
  if (ORDERS.has(sign)) {
    if (number === null) refuse(`${sign} compares numbers, and "${text}" is none: use = or != for text`);
    return (row) => typeof valueOf(row) === "number" && ORDERS.get(sign)(valueOf(row), number);
  }
  const parts = kind === "word" && text.includes("*") ? text.split("*") : null, wantsEqual = sign !== "!=";

  function isEqual(value) {
    if (number !== null && typeof value === "number") return value === number;
    if (typeof value === "boolean" || value === null) return text.toLowerCase() === String(value) || (Boolean(parts) && text === "*");
    const own = typeof value === "object" ? JSON.stringify(value) : String(value);
    return parts ? matchesParts(own, parts) : own === text;
  }

  if (key === "tag") return (row) => row.tags.some(isEqual) === wantsEqual;
  return (row) => valueOf(row) !== undefined && isEqual(valueOf(row)) === wantsEqual;
}

// `parts` are what stands between the stars of a pattern. A regular expression could take exponential time.
function matchesParts(text, parts) {
  let position = parts[0].length;
  for (const part of parts.slice(1, -1)) {
    position = text.indexOf(part, position);
    if (position < 0) return false;
    position += part.length;
  }
  return text.startsWith(parts[0]) && text.endsWith(parts.at(-1)) && position <= text.length - parts.at(-1).length;
}

function numberFor(key, text) {
  if (key === "created") return secondsAt(text);
  if (/^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text)) return Number(text);
  return key === "seconds" ? secondsIn(text) : null;
}

function secondsAt(text) {
  const [, day, time = "00:00", zone = ""] = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d(?::\d\d(?::\d\d(?:\.\d+)?)?)?)(Z|[-+]\d\d:\d\d)?)?$/.exec(text) ?? [];
  // With a time and no zone, JavaScript reads a date as local. It would take 30 February for 2 March.
  const seconds = Date.parse(`${day}T${time.length > 2 ? time : `${time}:00`}${zone}`) / 1000;
  const isDate = day && Number.isFinite(seconds) && new Date(day).toISOString().startsWith(day);
  return isDate ? seconds : refuse(`"${text}" is no date: write one as 2026-01-31 or 2026-01-31T18:30`);
}

function secondsIn(text) {
  const number = String.raw`(\d+(?:\.\d*)?|\.\d+)`, typed = text.trim().toLowerCase();
  const units = new RegExp(String.raw`^(?:${number}\s*d(?:ays?)?[\s,]*)?(?:${number}\s*h\s*)?(?:${number}\s*m(?:in)?\s*)?(?:${number}\s*s)?$`);
  const clock = /^(?:(\d+)\s*days?[\s,]+(?=\d+:\d+:))?(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:\.\d+)?)$/;
  const match = typed && typed.length <= 40 && (units.exec(typed) ?? clock.exec(typed));
  if (!match) refuse(`"${text}" is not a duration: write 90s, 1h30m, 2d, mm:ss or hh:mm:ss`);
  return [86400, 3600, 60, 1].reduce((sum, size, index) => sum + size * Number(match[index + 1] ?? 0), 0);
}
