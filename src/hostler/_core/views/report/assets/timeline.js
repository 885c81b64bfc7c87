// Bars along time, in rows: the workers of a run, or the slots of a sweep.

const MOST_BARS = 300;

// A span has a `row`, `began` and `ended` in seconds, a `status`, a function for its `label`, and perhaps a `name`.
function timeline(key, rows, spans, decorate = () => [[], []], listeners = {}) {
  const end = extent(spans.map((span) => span.ended))[1], [unit, size] = timeUnit(end);
  const height = Math.min(58 + 30 * Math.max(rows.length, 2), 640);
  return chart(key, height, (zoom) => {
    const [from, to] = zoom.x && zoom.along === unit ? zoom.x.map((each) => each * size) : [0, end];
    const visible = spans.filter((span) => span.ended >= from && span.began <= to), isCrowded = visible.length > MOST_BARS;
    const drawn = isCrowded ? [...grouped(visible, (span) => span.row).values()].flatMap((own) => joinedSpans(own, ((to - from) * rows.length) / MOST_BARS)) : visible;
    const traces = [...grouped(drawn, (span) => span.status)].map(([status, own]) => ({
      type: "bar", orientation: "h", width: 0.62, y: own.map((span) => span.row),
      base: own.map((span) => span.began / size), x: own.map((span) => (span.ended - span.began) / size),
      marker: { color: colour(status), opacity: 0.85, line: { color: colour("card"), width: drawn.length < 400 && !isCrowded ? 1 : 0 } },
      hovertext: own.map((span) => span.label()), customdata: own.map((span) => span.name), hovertemplate: "%{hovertext}<extra></extra>",
    }));
    const [more, shapes] = decorate(size);
    const longest = innerWidth < 640 ? 16 : 44;
    const ticks = { tickvals: rows.map((_, index) => index), ticktext: rows.map((row) => clipped(row, longest, rows)) };
    const yaxis = { ...(rows.length <= 48 && ticks), range: [rows.length - 0.5, -0.5], showgrid: false, fixedrange: true };
    const margin = { l: 16 + 6.5 * Math.min(extent([0, ...rows.map((row) => row.length)])[1], longest), r: 20, t: 10, b: 48 };
    const notes = [isCrowded && "Short spans are joined, in the colour of the commonest status. Zoom in to see each."];
    return [[...traces, ...more], { barmode: "overlay", margin, shapes, xaxis: { name: unit, rangemode: "tozero", nticks: 12 }, yaxis }, { notes }];
  }, listeners);
}

// One bar for the spans of a row that begin in the same interval of this length.
function joinedSpans(spans, seconds) {
  return [...grouped(spans, (span) => Math.floor(span.began / seconds)).values()].map((own) => {
    if (own.length === 1) return own[0];
    const counts = [...grouped(own, (span) => span.status)].sort(([, a], [, b]) => b.length - a.length);
    const label = () => counts.map(([status, each]) => `${each.length} ${status}`).join(", ");
    return { row: own[0].row, began: own[0].began, ended: own.at(-1).ended, status: counts[0][0], label };
  });
}
