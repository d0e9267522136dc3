// The address holds the view. Every link and control only changes it, and render() draws the rest.

const PAGE_SIZE = 50;
const MOST_CELLS = 1e8;  // of a diff's table: two summaries of 10,000 words
const COLOURS = ["blue", "orange", "green", "red", "purple"];
const DASHES = ["", "6 2", "2 2", "8 2 2 2", "1 3"];

// The charts, by title: which metrics each shows. The part in brackets names a line.
const CHARTS = {
  "Accuracy": /^((?:eval_)?accuracy)$/,
  "Mean reward": /^reward_(.*)_mean$/,
  "Mean rubric score": /^rubric_(.*)_mean$/,
  "Spread of rewards": /^reward_(.*)_std$/,
  "Mean advantage": /^advantage_(.*)_mean$/,
  "Flat pools and clipping": /^(flat_pools|clip_share)$/,
  "Endings": /^end_(.*)$/,
  "Rounds": /^((?:eval_)?rounds)$/,
  "Unjudged turns": /^unjudged_(.*)$/,
  "Loss": /^(loss|kl)$/,
  "Entropy": /^(entropy)$/,
  "Gradient norm": /^(gradient_norm)$/,
  "Learning rate": /^(lr)$/,
  "Sampler against trainer": /^(sampler_gap)$/,
  "Seconds": /^seconds_(rollout|update|eval)$/,
};

// ---------------------------------------------------------------- The data

async function unpack(base64) {
  const packed = await fetch("data:;base64," + base64);
  const text = await new Response(packed.body.pipeThrough(new DecompressionStream("gzip"))).text();
  return text.split("\n").filter(Boolean).map(line => JSON.parse(line));
}

const [packedRun, ...packedSets] = document.getElementById("data").textContent.split(" ");
const [run] = await unpack(packedRun);
const isTraining = "metrics" in run;

// A set of episodes by its name. Each row gets its `full` record, if the report had room for it.
async function openSet(name = run.sets[0].name) {
  const index = run.sets.findIndex(set => set.name === name);
  const set = run.sets[index];
  set.opened ??= unpack(packedSets[index]).then(records => {
    const full = new Map(records);
    set.rows = set.rows.map(([id, question, gold, answer, correct, end, rounds], n) => (
      {n, id, question, gold, answer, correct, end, rounds, full: full.get(n)}
    ));
  });
  await set.opened;
  return set;
}

function verdict(row) {
  if (row.end === "failed") return "void";
  if (row.correct === null) return "unscored";
  return row.correct ? "right" : "wrong";
}

function setTitle(name) {
  if (!isTraining) return name;
  return name.replace("held-out/step-", "Held-out, step ").replace("episodes/step-", "Training, step ");
}

// ---------------------------------------------------------------- Elements

// Strings become text nodes, so nothing that a page or a model wrote can become markup.
function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "path", "polyline", "circle", "text"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child);
  }
  return node;
}

const count = n => n.toLocaleString("en");
const short = x => x && Math.abs(x) < 1e-3 ? x.toExponential(1) : String(+x.toPrecision(3));
const percent = x => (100 * x).toFixed(1) + "%";
const signed = x => (x > 0 ? "+" : "") + x.toFixed(2);
const faint = (...children) => make("span", {class: "faint"}, children);
const paragraph = (...children) => make("p", {class: "text"}, children);
const link = (state, ...children) => make("a", {href: "#" + new URLSearchParams(state)}, children);

// What may scroll can take the focus, so that the arrow keys reach all of it.
const box = (...children) => make("p", {class: "text box", tabindex: 0}, children);

function table(header, rows, kind = "") {
  const cell = content => content?.tagName === "TD" ? content : make("td", {}, content);
  const head = make("tr", {}, header.map(title => make("th", {}, title)));
  const body = rows.map(cells => make("tr", {}, cells.map(cell)));
  return make("div", {class: "scroll " + kind, tabindex: 0}, make("table", {}, head, body));
}

const folded = (title, ...children) => make("details", {}, make("summary", {}, title), children);

// A control for one part of the address. A new choice starts the list from its first page.
function control(state, name, title, field) {
  field.id = name;
  field.value = state[name];
  field.oninput = () => {
    const address = "#" + new URLSearchParams({...state, page: 0, [name]: field.value});
    if (field.tagName === "SELECT") {
      location.hash = address;
    } else {
      // Not a step of history for each letter. And the field stays, since one may be composing in it.
      state[name] = field.value;
      history.replaceState(null, "", address);
      field.dispatchEvent(new Event("typed", {bubbles: true}));
    }
  };
  return make("label", {}, title, field);
}

function choice(state, name, title, options) {
  const field = make("select", {}, options.map(([value, label]) => make("option", {value}, label)));
  return control(state, name, title, field);
}

// ---------------------------------------------------------------- Overview

function chart(title, pattern, names) {
  const lines = names.filter(name => pattern.test(name)).map(name => ({
    name,
    label: name.match(pattern)[1].replace(/^eval_.*/, "held-out").replace(/^(accuracy|rounds)$/, "training"),
    rows: run.metrics.filter(row => row[name] != null),
  }));
  const value = (row, name) => +row[name].toFixed(10);  // a mean of 1e-17 is 0
  const intervals = title === "Accuracy" ? run.metrics.filter(row => row.eval_interval) : [];
  const values = lines.flatMap(line => line.rows.map(row => value(row, line.name)));
  values.push(...intervals.flatMap(row => row.eval_interval));
  if (!values.length || (title !== "Accuracy" && !values.some(Boolean))) return null;

  const format = title === "Accuracy" ? percent : short;
  const low = Math.min(...values);
  const high = Math.max(...values);
  const last = Math.max(1, run.metrics.at(-1).step);
  const x = step => 56 + 216 * step / last;
  const y = number => 112 - 100 * (number - low) / (high - low || 1);
  const label = (left, top, text) => make("text", {x: left, y: top, "text-anchor": "end"}, text);

  const picture = make("svg", {viewBox: "0 0 280 134", role: "img", "aria-label": `${title} by step`},
    make("path", {d: "M56 8V116H276", fill: "none", stroke: "var(--faint)"}),
    [...new Set([low, (low + high) / 2, high])].map(tick => label(52, y(tick) + 4, format(tick))),
    label(60, 130, "0"),
    label(276, 130, `step ${count(last)}`),
    intervals.map(({step, eval_interval: [from, to]}) => (
      make("path", {d: `M${x(step)} ${y(from)}V${y(to)}`, stroke: "var(--text)", "stroke-width": 2})
    )),
  );

  const legend = lines.filter(line => line.rows.length).map(({name, label, rows}, i) => {
    const colour = `var(--${COLOURS[i % 5]})`;
    const stroke = {fill: "none", stroke: colour, "stroke-width": 1.5, "stroke-dasharray": DASHES[i % 5]};
    const points = rows.map(row => [x(row.step), y(value(row, name))]);
    picture.append(make("polyline", {points: points.join(" "), ...stroke}));
    for (const [cx, cy] of points.length < 15 ? points : []) {
      picture.append(make("circle", {cx, cy, r: 2.5, fill: colour}));
    }

    const reading = make("b", {});
    const sample = make("svg", {width: 22, height: 8, "aria-hidden": true}, make("path", {d: "M0 4H18", ...stroke}));
    const read = step => {
      const row = rows.findLast(row => row.step <= step) ?? rows[0];
      reading.textContent = format(value(row, name)) + (row.step === step ? "" : ` (step ${row.step})`);
    };
    return {read, node: make("div", {}, sample, `${label}: ${format(value(rows[0], name))} → `, reading)};
  });

  const cursor = make("path", {stroke: "var(--line)"});
  picture.prepend(cursor);
  return {
    node: make("figure", {}, make("h3", {}, title), picture, legend.map(line => line.node)),
    read(step) {
      cursor.setAttribute("d", `M${x(step)} 8V116`);
      legend.forEach(line => line.read(step));
    },
  };
}

function curves(state) {
  const names = [...new Set(run.metrics.flatMap(Object.keys))];
  const charts = Object.entries(CHARTS).map(([title, pattern]) => chart(title, pattern, names)).filter(Boolean);
  const last = run.metrics.at(-1).step;
  state.step ??= last;

  const slider = control(state, "step", faint(), make("input", {type: "range", min: 0, max: last}));
  const read = () => {
    slider.firstChild.textContent = `Each line's first value → its value at step ${state.step}`;
    charts.forEach(chart => chart.read(+state.step));
  };
  slider.addEventListener("typed", read);
  read();

  const isThinned = run.metrics.length < last;
  return [
    make("h2", {}, "Curves"),
    slider,
    isThinned && paragraph(faint(`${count(run.metrics.length)} of the steps are drawn; metrics.jsonl has all.`)),
    make("div", {class: "grid"}, charts.map(chart => chart.node)),
  ];
}

// eval.py's own table, from its Markdown, with a link to each row's episodes.
function comparison() {
  const lines = run.comparison.trim().split("\n");
  const tabled = lines.filter(line => line.startsWith("|")).map(line => line.slice(1, -1).split("|"));
  // The model and the paired difference come last there, where a narrow screen would hide them.
  const reordered = c => [c.at(-2), ...c.slice(0, 5), c.at(-1), ...c.slice(5, -2)];
  const [header, , ...rows] = tabled.map(reordered);
  const linked = rows.map((cells, i) => [link({view: "episodes", set: run.sets[i].name}, "Episodes"), ...cells]);
  return [table(["Open", ...header], linked, "pool"), paragraph(faint(lines.at(-1)))];
}

function overview(state) {
  const figure = ([title, value, about]) => make("div", {class: "figure"}, title, make("b", {}, value), faint(about));
  const cost = Object.entries(run.cost ?? {}).map(([name, n]) => `${count(n)} ${name.replaceAll("_", " ")}`);
  const settings = Object.entries(run.settings).filter(([, value]) => String(value ?? "") !== "");
  const types = Object.entries(run.by_type ?? {}).map(([type, scores]) => (
    [type, count(scores.questions), percent(scores.accuracy), scores.interval.map(percent).join(" to ")]
  ));

  return [
    run.warnings.map(text => make("p", {class: "warning"}, "Warning: ", text)),
    run.comparison ? comparison() : make("div", {class: "grid"}, run.figures.map(figure)),
    cost.length && paragraph(make("b", {}, "Cost: "), cost.join(", ")),
    types.length && table(["Type", "Questions", "Accuracy", "95% interval"], types),
    folded(run.comparison ? "Settings of the first row" : "Settings", box(settings.map(([k, v]) => `${k} = ${v}\n`))),
    isTraining && curves(state),
  ];
}

// ---------------------------------------------------------------- The list of episodes

function outcome(row) {
  const word = verdict(row);
  const mark = {right: "✓ ", wrong: "✗ "}[word] ?? "";
  return [make("b", {class: word}, mark + word), ` · ${row.end} · ${row.rounds} round${row.rounds === 1 ? "" : "s"}`];
}

function matches(row, state) {
  if (state.verdict && verdict(row) !== state.verdict) return false;
  if (state.end && row.end !== state.end) return false;
  if (!state.search) return true;

  const turns = row.full?.turns.flatMap(turn => [turn.response, turn.seen, turn.unseen]) ?? [];
  row.text ??= [row.id, row.full?.question ?? row.question, row.gold, row.answer, ...turns].join("\n").toLowerCase();
  return row.text.includes(state.search.trim().toLowerCase());
}

function tally(rows) {
  const counts = ["right", "wrong", "void", "unscored"].map(word => [rows.filter(row => verdict(row) === word), word]);
  return counts.filter(([some]) => some.length).map(([some, word]) => `${count(some.length)} ${word}`).join(", ");
}

function listing(set, state) {
  const found = set.rows.filter(row => matches(row, state));
  found.sort((a, b) => (b.id === state.search.trim()) - (a.id === state.search.trim()));  // that very id first
  const page = Math.max(0, Math.min(+state.page || 0, Math.ceil(found.length / PAGE_SIZE) - 1));
  const start = PAGE_SIZE * page;
  const shown = found.slice(start, start + PAGE_SIZE);

  const item = row => make("li", {},
    link({view: "episode", set: set.name, row: row.n}, `${row.id}: ${row.question}`),
    make("div", {},
      outcome(row),
      faint(` · answer: ${row.answer || "none"}`, row.gold && ` · gold: ${row.gold}`, !row.full && " · listed only"),
    ),
  );
  const range = found.length > PAGE_SIZE ? ` Showing ${count(start + 1)} to ${count(start + shown.length)}.` : "";
  return {
    status: `${count(found.length)} of ${count(set.rows.length)} episodes: ${tally(found) || "none"}.${range}`,
    nodes: [
      make("ul", {class: "episodes"}, shown.map(item)),
      make("nav", {"aria-label": "Pages"},
        start > 0 && link({...state, page: page - 1}, "Previous page"),
        start + PAGE_SIZE < found.length && link({...state, page: page + 1}, "Next page"),
      ),
    ],
  };
}

function leftOut(set) {
  const full = set.rows.filter(row => row.full).length;
  const order = set.name.startsWith("episodes/") ? "the first groups" : "wrong ones first";
  return [
    isTraining && "This report has only a spread of steps; the run's folder has them all. ",
    full < set.rows.length
      ? `It has room for ${count(full)} of these episodes in full, ${order}. The others' turns can't be read or searched here. `
      : "All of these episodes are here in full. ",
    run.cut_at !== null && `The list cuts texts at ${run.cut_at} characters.`,
  ];
}

async function episodes(given) {
  const set = await openSet(given.set);
  const state = {search: "", verdict: "", end: "", page: 0, ...given, set: set.name};
  const anyOf = values => [["", "any"], ...[...new Set(values)].map(value => [value, value])];

  const controls = make("div", {class: "controls"},
    run.sets.length > 1 && choice(state, "set", "From", run.sets.map(({name}) => [name, setTitle(name)])),
    control(state, "search", "Text or id", make("input", {type: "search"})),
    choice(state, "verdict", "Verdict", anyOf(["right", "wrong", "void", ...set.rows.map(verdict)])),
    choice(state, "end", "Ending", anyOf([...set.rows.map(row => row.end), state.end].filter(Boolean))),
  );
  const status = make("p", {role: "status"});
  const list = make("div", {});
  const draw = () => {
    const found = listing(set, state);
    status.textContent = found.status;
    list.replaceChildren(...found.nodes);
  };
  controls.addEventListener("typed", () => {
    state.page = 0;
    draw();
  });
  draw();
  return [controls, paragraph(faint(leftOut(set))), status, list];
}

// ---------------------------------------------------------------- One episode

// The words that two texts have in common are their longest common subsequence. Chinese goes by character.
function diff(before, after) {
  const words = text => text.match(/\s*(?:\p{Ideographic}|(?:(?!\p{Ideographic})[\p{L}\p{M}\p{N}])+|\S)/gu) ?? [];
  const a = words(before);
  const b = words(after);
  const numbers = new Map([...a, ...b].map((word, n) => [word.trim(), n]));
  const [aKeys, bKeys] = [a, b].map(list => list.map(word => numbers.get(word.trim())));
  if (a.length * b.length > MOST_CELLS) return [faint("[too long to compare] "), after];

  // common[i][j] is the length of that subsequence for a from i on, and b from j on.
  const common = Array.from({length: a.length + 1}, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      const skipped = Math.max(common[i + 1][j], common[i][j + 1]);
      common[i][j] = aKeys[i] === bKeys[j] ? common[i + 1][j + 1] + 1 : skipped;
    }
  }

  const runs = [];
  const add = (tag, word) => runs.at(-1)?.tag === tag ? runs.at(-1).text += word : runs.push({tag, text: word});
  let i = 0;
  let j = 0;
  while (i < a.length || j < b.length) {
    if (aKeys[i] === bKeys[j]) {
      add("span", b[j++]);
      i++;
    } else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1])) {
      add("del", a[i++]);
    } else {
      add("ins", b[j++]);
    }
  }
  return runs.map(({tag, text}) => make(tag, {}, text));
}

function calls([name, values]) {
  if (name === "several") return values.calls.flatMap(calls);
  const text = Object.values(values).map(value => [value].flat().join(" | ")).filter(Boolean).join("; ");
  return paragraph(make("b", {}, `${name}: `), text);
}

function results(turn) {
  const title = `${count(turn.unseen.length)} characters of the results never reached the model`;
  return [
    turn.seen && box(turn.seen),
    turn.unseen && folded(make("span", {class: "trimmed"}, title), box(turn.unseen)),
  ];
}

function scoring(turn) {
  if (turn.advantage === null && turn.rubric === null) return null;
  const reasons = turn.reasons.length ? turn.reasons : ["No reason is recorded."];
  const lines = [
    turn.rubric !== null && [`r_rubric = ${+turn.rubric.toFixed(4)}`, reasons.map(reason => `\n    ${reason}`), "\n"],
    turn.arithmetic.join("\n") || "It has no reward, so it is in no pool and is not trained on.",
  ];
  return box(lines);
}

function showTurn(turn, previous, episode) {
  const isLoss = event => event.turn === turn.index && !["found", "kept"].includes(event.what);
  const lost = episode.facts.flatMap(fact => fact.events.filter(isLoss).map(({what, instead}) => (
    `Gold fact ${what}: ${fact.answer}` + (instead ? `. It now says: ${instead}` : "")
  )));
  const readsFirst = turn.role === "reader";  // rag's results are its input
  const prompt = turn.prompt.map(n => episode.messages[n]).map(([role, text]) => [faint(role), box(text)]);

  return make("section", {class: turn.summary ? "turn summarises" : "turn", "data-turn": turn.index, tabindex: -1},
    make("h3", {}, `Round ${turn.round} · ${turn.role}`,
      turn.malformed && make("span", {class: "wrong"}, " · malformed"),
      turn.retries && faint(` · try ${turn.retries + 1}`),
      turn.reward !== null && [" · ", make("span", {class: pushed(turn)}, `A ${signed(turn.advantage)}`)],
    ),
    readsFirst && results(turn),
    turn.thinking && folded(`Thinking, ${count(turn.thinking.length)} characters`, box(turn.thinking)),
    turn.rest && paragraph(turn.rest),
    turn.summary && make("p", {class: "text diff"}, diff(previous, turn.summary)),
    turn.unsupported.length && make("p", {class: "wrong"}, "Not in its prompt: ", turn.unsupported.join(", ")),
    turn.action && calls(turn.action),
    !readsFirst && results(turn),
    lost.map(text => make("p", {class: "warning"}, text)),
    scoring(turn),
    folded("Prompt and whole reply", prompt, faint("reply"), box(turn.response)),
  );
}

const pushed = turn => turn.advantage > 0 ? "up" : turn.advantage < 0 ? "down" : "";

function showTurns(episode) {
  let summary = "";
  return (episode?.turns ?? []).map((turn, i, turns) => {
    const skipped = i && turn.index - turns[i - 1].index - 1;
    const node = showTurn(turn, summary, episode);
    summary = turn.summary ?? summary;
    return [skipped && make("p", {class: "warning"}, `${count(skipped)} turns are left out here.`), node];
  });
}

// "found in round 1, kept in rounds 1–3, dropped in round 4"
function story(events) {
  const spans = [];
  for (const {round, what} of events) {
    if (spans.at(-1)?.what !== what) spans.push({what, from: round});
    spans.at(-1).to = round;
  }
  const rounds = ({from, to}) => from === to ? `round ${from}` : `rounds ${from}–${to}`;
  const parts = spans.map((span, i) => [i && ", ", make("span", {class: span.what}, `${span.what} in ${rounds(span)}`)]);
  return parts.length ? parts : make("span", {class: "wrong"}, "never found");
}

// All that stands above an episode's turns.
function showOutcome(set, row) {
  const episode = row.full;
  const gold = episode?.gold.join(" | ") ?? row.gold;
  const head = paragraph(outcome(row), ` · answer: ${(episode ?? row).answer || "none"}`, gold && ` · gold: ${gold}`);
  if (!episode) {
    const file = isTraining ? `${set.name}.jsonl` : `${set.name}/episodes.jsonl`;
    return [head, paragraph(`This report had no room for its turns. It is line ${count(row.n + 1)} of ${file}.`)];
  }

  const facts = episode.facts.map(({query, answer, events}) => [[query && faint(query, " → "), answer], story(events)]);
  return [
    head,
    episode.error && make("p", {class: "warning"}, episode.error),
    episode.judge_reply && folded("The judge's reply", box(episode.judge_reply)),
    episode.sources?.length && folded("Sources shown", box(episode.sources.map(source => source.join("  ") + "\n"))),
    facts.length && table(["Gold fact", "What became of it"], facts, "facts"),
  ];
}

// The question's other episodes and, in training, each turn's reward and advantage.
function group(set, chosen) {
  const members = set.rows.filter(row => row.id === chosen.id);
  if (members.length < 2) return null;

  const rows = members.map((row, i) => {
    const address = {view: "episode", set: set.name, row: row.n};
    const name = `${i + 1}. ${verdict(row)}`;
    const turns = row.full?.turns.filter(turn => turn.advantage !== null) ?? [];
    const cells = turns.map(turn => make("td", {class: pushed(turn)},
      link({...address, turn: turn.index},
        turn.role, make("br", {}), turn.reward === null ? "no reward" : `r ${short(turn.reward)}, A ${signed(turn.advantage)}`,
      ),
    ));
    return [row === chosen ? make("b", {}, `${name} (this)`) : link(address, name), ...cells];
  });
  return [make("h2", {}, `Its group: ${tally(members)}`), table([], rows, "pool"), make("h2", {}, "Its turns")];
}

async function episode(state) {
  const set = await openSet(state.set);
  const row = set.rows[state.row];
  if (!row) return paragraph("This report has no such episode.");

  return [
    paragraph(
      link({view: "episodes", set: set.name}, setTitle(set.name)),
      ` · id ${row.id}`,
      alike(set.name) && [" · ", link({view: "sides", row: row.n, ...partners(set.name)}, "side by side")],
    ),
    make("h2", {class: "text"}, row.full?.question ?? row.question),
    showOutcome(set, row),
    group(set, row),
    showTurns(row.full),
  ];
}

// ---------------------------------------------------------------- Side by side

// The sets that have the same questions as this one, row for row.
const alike = name => run.alike.find(names => names.includes(name));

function partners(name) {
  const [first, ...others] = alike(name);
  return {left: first, right: name === first ? others.at(-1) : name};
}

// The turns with which both episodes begin are folded away, so that each side opens where they part.
function showPair(sets, rows) {
  const [a, b] = rows.map(row => row.full?.turns ?? []);
  let same = 0;
  while (a[same] && b[same] && a[same].response === b[same].response && a[same].seen === b[same].seen) same++;
  if (a[same]?.summary) same = Math.max(0, same - 1);  // with the results that it sums up

  const side = (row, i) => {
    const turns = showTurns(row.full);
    return make("div", {},
      make("h2", {}, setTitle(sets[i].name)),
      showOutcome(sets[i], row),
      same && folded(`The first ${same} of its turns, which are the same on both sides`, turns.slice(0, same)),
      turns.slice(same),
    );
  };
  return [make("h2", {class: "text"}, rows[0].full?.question ?? rows[0].question), make("div", {class: "sides"}, rows.map(side))];
}

async function sides(given) {
  const state = {view: "sides", left: alike(given.left) ? given.left : run.alike[0][0]};
  state.right = alike(state.left).findLast(name => name !== state.left);
  if (alike(state.left).includes(given.right)) state.right = given.right;
  const left = await openSet(state.left);
  const right = await openSet(state.right);

  const pairs = left.rows.map(row => [row, right.rows[row.n]]);
  state.row = given.row ?? run.turned[state.left][0] ?? 0;
  const offered = pairs.filter(([a, b]) => (a.full && b.full) || a.n === +state.row);

  const turned = (from, to) => count(pairs.filter(([a, b]) => verdict(a) === from && verdict(b) === to).length);
  const option = ([a, b]) => [a.n, `${verdict(a)} → ${verdict(b)} · ${a.id}: ${a.question.slice(0, 70)}`];
  const titled = names => names.map(name => [name, setTitle(name)]);
  return [
    make("div", {class: "controls"},
      !isTraining && choice(state, "left", "Left", titled(run.alike.flat())),
      !isTraining && choice(state, "right", "Right", titled(alike(state.left))),
      choice(state, "row", "Question", offered.map(option)),
    ),
    paragraph(faint(
      `Of ${count(pairs.length)} episodes, ${turned("wrong", "right")} went from wrong to right, `,
      `and ${turned("right", "wrong")} from right to wrong. ${count(offered.length)} are offered here.`,
    )),
    pairs[state.row] ? showPair([left, right], pairs[state.row]) : paragraph("This report has no such episode."),
  ];
}

// ---------------------------------------------------------------- The page

const TABS = {
  overview: "Overview",
  ...(run.sets.length && {episodes: "Episodes"}),
  ...(run.alike.length && {sides: isTraining ? "Before and after" : "Side by side"}),
};
const VIEWS = {overview, episodes, episode, sides};
const places = new Map();  // how far down the reader was at each address that they have left

async function content(state) {
  // A report is written again at each checkpoint, and may then hold other steps.
  const gone = [state.set, state.left, state.right].find(name => name && !run.sets.some(set => set.name === name));
  if (gone) return paragraph(`This report does not hold ${gone} now. The run's folder has its episodes.`);
  return VIEWS[state.view](state);
}

async function render(event) {
  const address = location.hash;
  const state = Object.fromEntries(new URLSearchParams(address.slice(1)));
  const isKnown = Object.keys(TABS).includes(state.view === "episode" ? "episodes" : state.view);
  if (!isKnown) state.view = "overview";
  if (event) places.set(event.oldURL, scrollY);

  const view = await content(state);
  if (address !== location.hash) return;  // the reader has moved on meanwhile

  const tabs = Object.entries(TABS).map(([name, title]) => link({view: name}, title));
  tabs[Object.keys(TABS).indexOf(state.view)]?.setAttribute("aria-current", "page");

  const main = document.querySelector("main");
  const control = document.activeElement.id;
  document.querySelector("nav").replaceChildren(...tabs);
  main.replaceChildren(make("div", {}, view));
  main.dataset.address = address;

  // The keyboard stays on its control, or else goes on from what the address points to.
  const turn = main.querySelector(`[data-turn="${+state.turn}"]`);
  if (event) (document.getElementById(control) ?? turn ?? main).focus({preventScroll: true});
  if (turn) turn.scrollIntoView();
  else if (!control) scrollTo(0, places.get(location.href) ?? 0);
}

const kind = run.comparison ? "comparison" : run.settings.algorithm ?? (isTraining ? "SFT" : run.settings.agent);
document.title = `${run.name}: ${kind}`;
document.querySelector("h1").textContent = document.title;
history.scrollRestoration = "manual";
addEventListener("hashchange", render);
render();
