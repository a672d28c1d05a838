// Keys are the callers' data, so they only ever reach the page through textContent.

/**
 * @typedef {{key: string, partition: number, share: number, error: number}} HotKey
 * @typedef {{
 *   events: number, skew_ratio: number, shared_skew_ratio: number, hot_keys: HotKey[], remedy: ?string,
 *   diagnosis: {code: string, detail: string, advice: string},
 *   partitions: {partition: number, events: number, bytes: number, reachable: boolean, isolated: boolean}[],
 *   split_keys: {events: number, examples: {key: string, partitions: number[]}[]},
 *   history: {seconds_ago: number, events_per_second: number, skew_ratio: number}[],
 * }} Skew
 * @typedef {{
 *   owned_partitions: number[], duplicates: number, held_events: number, late_events: number,
 *   window_bytes: number, window_memory: number, last_rebuild_seconds: number, error: ?string,
 * }} Once
 * @typedef {{
 *   name: string, policy: string, fingerprint: string, paused: boolean, unavailable?: string,
 *   queued_bytes: number, once: ?Once, skew: Skew, move: ?Move, errors: Record<string, number>,
 *   overflow: ?{error: ?string, queues: Queue[]},
 * }} Topic
 * @typedef {{
 *   reason: string, tenant: ?string, state: string, events: number, oldest_seconds: number, seconds_left: ?number,
 *   slowest_group: ?string, error: ?string,
 * }} Queue
 * @typedef {{
 *   state: string, from: ?string, to: string, reason: ?string,
 *   partitions: {partition: number, state: string, unread: Record<string, number>}[],
 * }} Move
 * @typedef {{
 *   error: ?string,
 *   replicas: {name: string, version: string, last_seen_seconds: number, is_self: boolean, wants: Record<string, string>}[],
 * }} Fleet
 * @typedef {{
 *   version: string, unready: ?string, reload_error: ?string, memory: {used: number, limit: number},
 *   kafka: {up: boolean, brokers: number[], last_error: ?{at: string, error: string}}, topics: Topic[], fleet: ?Fleet,
 *   patterns: {name: string, running: number, max_topics: number}[],
 * }} Status
 * @typedef {{status: string, key?: string, key_base64?: string, rule?: string, partition?: number,
 *   code?: string, topic?: string, records?: Routed[]}} Routed
 * @typedef {{
 *   places: {routing: string, rule: ?string, partitions: number[]}[], count: number, notes: string[],
 *   searched: {partition: number, from: number, whole: boolean}[],
 *   records: {partition: number, offset: number, time: ?string, value_bytes: ?number, value?: string, read_by: string[]}[],
 * }} Found
 * @typedef {{value: number, hot: boolean, label: string, title: string}} Bar
 */

const REFRESH_MS = 2000;
const SKEWED = 1.5;
const HISTORY_SLICES = 60;
const SHOWN_TOPICS = 12;
const SHOWN_CHARACTERS = 500;
const ERRORS_COUNT_AS_NEW_MS = 60_000;

/** @type {Map<string, {total: number, roseAt: number}>} */
const errorCounts = new Map();
/** @type {?Status} */
let latest = null;

/** @type {(selector: string, within?: ParentNode) => HTMLElement} */
const find = (selector, within = document) => /** @type {HTMLElement} */ (within.querySelector(selector));
/** @type {(selector: string) => HTMLInputElement} */
const field = (selector) => /** @type {HTMLInputElement} */ (find(selector));
/** @type {(bytes: number) => string} */
const size = (bytes) => (bytes < 1 << 20 ? `${Math.ceil(bytes / 1024)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
/** @type {(share: number) => string} */
const percent = (share) => `${(100 * share).toFixed(1)}%`;
/** @type {(count: number, noun: string) => string} */
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
// fetch refuses a relative URL on a page that was opened with a password in its own.
/** @type {(path: string) => URL} */
const endpoint = (path) => new URL(path, location.origin + location.pathname);

/**
 * Messages put names in backticks.
 * @type {(element: HTMLElement, lines: (?string | undefined)[]) => void}
 */
function showLines(element, lines) {
  const text = lines.filter(Boolean).join("\n");
  const pieces = text.split(/`([^`\n]+)`/);
  element.replaceChildren(...pieces.map((textContent, index) => (
    index % 2 ? Object.assign(document.createElement("code"), { textContent }) : textContent
  )));
  element.hidden = !text;
}

/** @type {(table: HTMLElement, cells: string[]) => void} */
function addRow(table, cells) {
  const row = /** @type {HTMLTableSectionElement} */ (find("tbody", table)).insertRow();
  for (const text of cells) Object.assign(row.insertCell(), { textContent: text, title: text });
}

/** @type {(badge: HTMLElement, text: string, tone: string) => void} */
function showBadge(badge, text, tone) {
  badge.textContent = text;
  badge.className = `badge ${tone}`;
}

/** @type {(chart: HTMLElement, bars: Bar[]) => void} */
function drawBars(chart, bars) {
  const most = Math.max(1, ...bars.map((bar) => bar.value));
  chart.style.gap = bars.length > 100 ? "0" : "";
  chart.replaceChildren(...bars.map(({ value, hot, label, title }) => {
    const bar = Object.assign(document.createElement("div"), { title, className: hot ? "hot" : "" });
    bar.style.height = `${(92 * value) / most}%`;
    bar.dataset.label = label;
    return bar;
  }));
}

/** @type {(card: ParentNode, skew: Skew, isSkewed: boolean) => void} */
function drawCharts(card, { partitions, history }, isSkewed) {
  const shared = partitions.filter((load) => load.reachable && !load.isolated);
  const mean = shared.reduce((sum, load) => sum + load.events, 0) / shared.length;
  const labelEvery = Math.ceil(partitions.length / 16);
  drawBars(find(".bars", card), partitions.map((load) => ({
    value: load.events,
    hot: isSkewed && !load.isolated && load.events >= SKEWED * mean,
    label: load.partition % labelEvery ? "" : String(load.partition),
    title: `Partition ${load.partition}: ${load.events} events, ${size(load.bytes)}`,
  })));
  const peak = Math.max(0, ...history.map((moment) => moment.events_per_second));
  find(".history-caption", card).textContent = `Events a second on this replica, last 10 minutes; peak ${Math.round(peak)}`;
  const blank = Array(HISTORY_SLICES - history.length).fill({ value: 0, hot: false, label: "", title: "" });
  drawBars(find(".history", card), blank.concat(history.map((moment) => ({
    value: moment.events_per_second,
    hot: isSkewed && moment.skew_ratio >= SKEWED,
    label: "",
    title: `${moment.seconds_ago} s ago: ${moment.events_per_second} a second, skew ${moment.skew_ratio.toFixed(2)}`,
  }))));
}

/** @type {(once: Once) => string} */
function describeOnce(once) {
  const counts = `${counted(once.duplicates, "duplicate")}, ${once.held_events} held, ${once.late_events} late`;
  const window = `${size(once.window_bytes)} of ${size(once.window_memory)} window_memory, last rebuilt in ${once.last_rebuild_seconds.toFixed(1)} s`;
  return `Owns partitions [${once.owned_partitions.join(", ")}]; ${counts}; ${window}. ${once.error ?? ""}`;
}

/** @type {(topic: Topic) => void} */
function noteErrors({ name, errors }) {
  const total = Object.values(errors).reduce((sum, count) => sum + count, 0);
  const before = errorCounts.get(name) ?? { total, roseAt: 0 };
  errorCounts.set(name, { total, roseAt: total > before.total ? Date.now() : before.roseAt });
}

/**
 * What is wrong with a topic, the worst thing first.
 * @type {(topic: Topic) => {label: string, rank: number}}
 */
function trouble({ name, paused, unavailable, once, skew, move, overflow }) {
  /** @type {[unknown, string][]} */
  const kinds = [
    [unavailable, "unavailable"],
    [overflow?.queues.some((queue) => queue.error), "overflow stuck"],
    [once?.error, "no owner"],
    [once && once.window_bytes > 0.9 * once.window_memory, "window full"],
    [paused, "paused"],
    [move && move.state !== "settled", move?.state === "moving" ? "moving" : "move waits"],
    [overflow?.queues.length, "deferring"],
    [overflow?.error, "cannot defer"],
    [Date.now() - (errorCounts.get(name)?.roseAt ?? 0) < ERRORS_COUNT_AS_NEW_MS, "errors"],
    [skew.diagnosis.advice, skew.diagnosis.code.replaceAll("_", " ")],
  ];
  const index = kinds.findIndex(([applies]) => applies);
  return index < 0 ? { label: "", rank: kinds.length } : { label: kinds[index][1], rank: index };
}

/** @type {(panel: HTMLElement, move: Move) => void} */
function showMove(panel, { state, from, to, reason, partitions }) {
  panel.hidden = state === "settled";
  const switched = partitions.filter((source) => source.state === "switched").length;
  const progress = partitions.length ? `${switched} of ${counted(partitions.length, "partition")} switched.` : "";
  showLines(find("p", panel), [`Routing ${from ?? "unknown"} → ${to}. ${progress} ${reason ? `Waiting, because ${reason}.` : ""}`]);
  find("ol", panel).replaceChildren(...partitions.map((source) => {
    const unread = Object.entries(source.unread).map(([group, records]) => `, ${group} has ${records} left`).join("");
    const textContent = `${source.partition} ${source.state}${unread}`;
    return Object.assign(document.createElement("li"), { className: source.state, textContent });
  }));
}

/** @type {(topic: Topic) => DocumentFragment} */
function card(topic) {
  const { name, policy, fingerprint, unavailable, queued_bytes, once, skew, move, errors, overflow } = topic;
  const made = document.importNode(/** @type {HTMLTemplateElement} */ (find("#card")).content, true);
  const { code, detail, advice } = skew.diagnosis;
  const { label } = trouble(topic);
  showBadge(find(".badge", made), label || code.replaceAll("_", " "), label ? "bad" : code === "balanced" ? "good" : "");
  find(".name", made).textContent = name;
  const summary = [policy, `skew ${skew.shared_skew_ratio.toFixed(2)}`, `${size(queued_bytes)} queued`, `routing ${fingerprint}`];
  find(".summary", made).textContent = summary.join(" · ");
  const examples = skew.split_keys.examples.map((split) => `${split.key} (${split.partitions.join(" and ")})`);
  const splits = examples.length ? `Keys that reached two partitions: ${examples.join(", ")}` : "";
  showLines(find(".diagnosis", made), [
    unavailable,
    once && describeOnce(once),
    overflow?.error && `Nobody more can be deferred: ${overflow.error}.`,
    ...(overflow?.queues ?? []).map(({ error }) => error && `Deferred events cannot be copied: ${error}.`),
  ]);
  find(".queues", made).hidden = !overflow?.queues.length;
  for (const { reason, tenant, state, events, oldest_seconds, seconds_left, slowest_group } of overflow?.queues ?? []) {
    const who = reason === "move" ? "the moving keys" : `${tenant ?? "a tenant"}, for its pace`;
    const left = seconds_left === null ? "unknown" : `${seconds_left} s`;
    addRow(find(".queues", made), [who, state.replace("_", " "), `${events}`, `${Math.round(oldest_seconds)} s`, left, slowest_group ?? ""]);
  }
  // These hold keys, whose backticks are their own.
  find(".diagnosis", made).prepend(`${[`${detail} ${advice}`, splits].filter(Boolean).join("\n")}\n`);
  find(".diagnosis", made).hidden = false;
  const counts = Object.entries(errors).map(([kind, count]) => `${count} ${kind}`).join(", ");
  showLines(find(".errors", made), [counts && `Errors on this replica since its start: ${counts}.`]);
  if (move) showMove(find(".move", made), move);
  find(".panels", made).hidden = skew.history.every((moment) => moment.events_per_second === 0) && skew.events === 0;
  drawCharts(made, skew, advice !== "");
  for (const { key, partition, share, error } of skew.hot_keys.slice(0, 5)) {
    addRow(find("table", made), [key, String(partition), percent(share) + (error >= 0.0005 ? ` +${percent(error)}` : "")]);
  }
  find(".remedy", made).hidden = !skew.remedy || (move !== null && move.state !== "settled");
  showLines(find(".remedy figcaption", made), ["Paste this into the topic's settings, once Kafka has that many partitions. Without `moves`, pause the topic first."]);
  find(".remedy pre", made).textContent = skew.remedy;
  return made;
}

/** @type {(lines: (?string | undefined)[]) => void} */
const showNotice = (lines) => showLines(find("#notice"), lines);

/** @type {(fleet: ?Fleet) => void} */
function showFleet(fleet) {
  find("#fleet").hidden = !fleet;
  find("#fleet tbody").replaceChildren();
  for (const { name, version, last_seen_seconds, is_self, wants } of fleet?.replicas ?? []) {
    const differences = Object.entries(wants).map(([topic, fingerprint]) => `${topic} wants ${fingerprint}`).join(", ");
    addRow(find("#fleet"), [is_self ? `${name} (this one)` : name, version, `${Math.round(last_seen_seconds)} s ago`, differences || "as in force"]);
  }
  showLines(find("#scope"), [fleet
    ? `Loads and keys are those of ${counted(fleet.replicas.length, "replica")} together.`
    : "Loads and keys are this replica's alone. With `fleet`, they are added up over all replicas."]);
}

/** @type {(topics: Topic[]) => void} */
function showTopics(topics) {
  const filter = field("#filter").value.trim().toLowerCase();
  const matching = topics.filter((topic) => topic.name.toLowerCase().includes(filter));
  const sorted = matching.toSorted((a, b) => trouble(a).rank - trouble(b).rank || b.skew.events - a.skew.events);
  find("#topics").replaceChildren(...sorted.slice(0, SHOWN_TOPICS).map(card));
  const rest = sorted.slice(SHOWN_TOPICS);
  const troubled = rest.filter((topic) => trouble(topic).label).length;
  const more = rest.length ? `${counted(rest.length, "more topic")}, ${troubled} in trouble. Use the filter to see them.` : "";
  const patterns = (latest?.patterns ?? []).map(({ name, running, max_topics }) =>
    `${name} serves ${counted(running, "topic")} now, of at most ${max_topics}. The filter finds any of them.`);
  showLines(find("#more"), [matching.length ? more : "No topic matches the filter.", ...patterns]);
}

/** @type {(status: Status) => void} */
function show(status) {
  const { version, unready, reload_error, kafka, memory, topics, fleet } = status;
  latest = status;
  find("#version").textContent = version;
  showBadge(find("#kafka"), kafka.up ? `Kafka is up: ${counted(kafka.brokers.length, "broker")}` : "Kafka does not answer", kafka.up ? "good" : "bad");
  field("#memory").value = String(memory.used / memory.limit);
  find("#memory-text").textContent = `${size(memory.used)} of ${size(memory.limit)}`;
  showNotice([
    unready && `Unready: ${unready}`,
    fleet?.error,
    reload_error && `The file on disk is not in force:\n${reload_error}`,
    kafka.last_error && `Kafka's last error, ${new Date(kafka.last_error.at).toLocaleString()}: ${kafka.last_error.error}`,
  ]);
  showFleet(fleet);
  for (const topic of topics) noteErrors(topic);
  // Drawing the cards again would take away a rule that is being copied.
  const selection = getSelection();
  if (!selection || selection.isCollapsed || !find("#topics").contains(selection.anchorNode)) showTopics(topics);
  const names = topics.map((topic) => topic.name);
  if (find("#topic").dataset.names !== String(names)) {
    find("#topic").dataset.names = String(names);
    find("#topic").replaceChildren(...names.map((name) => new Option(name)));
  }
}

async function refresh() {
  try {
    const response = await fetch(endpoint(`v1/status?${new URLSearchParams({ filter: field("#filter").value.trim() })}`));
    const body = await response.json();
    if (response.ok) show(body);
    else showNotice([body.detail]);
  } catch (error) {
    showNotice([`The gateway does not answer: ${error}`]);
  }
  setTimeout(refresh, REFRESH_MS);
}

/** @type {(result: Routed) => string} */
function describe({ status, key, key_base64, rule, partition, code, records, topic }) {
  if (records) return records.map(describe).join("\n");
  if (status !== "routed") return `${status}: ${code}`;
  return `key ${key ?? key_base64 ?? "(none)"} → ${topic ? `${topic}, ` : ""}partition ${partition}, by ${rule ?? "its setting"}`;
}

find("#route").addEventListener("submit", async (event) => {
  event.preventDefault();
  const url = endpoint(`v1/topics/${field("#topic").value}/route?${new URLSearchParams({ key: field("#key").value })}`);
  try {
    // A blob has no media type, so the gateway tells JSON from text as it does for curl.
    const answer = await (await fetch(url, { method: "POST", body: new Blob([field("#event").value]) })).json();
    find("#routed").textContent = answer.detail ?? answer.results.map(describe).join("\n");
  } catch (error) {
    find("#routed").textContent = `The gateway does not answer: ${error}`;
  }
});

/** @type {(found: Found) => void} */
function showFound({ places, searched, count, records, notes }) {
  showLines(find("#found"), [
    ...places.map(({ routing, rule, partitions }) => (
      `Routing ${routing.replace("_", " ")}: ${rule ? `partition ${partitions}, by \`${rule}\`` : "any partition"}.`
    )),
    ...searched.map(({ partition, from, whole }) => (
      whole ? null : `Partition ${partition} was read only from offset ${from}; \`keyway find\` can read more.`
    )),
    `Found ${counted(count, "record")}${count > records.length ? `, of which these are the last ${records.length}` : ""}.`,
    ...notes.map((note) => `Note: ${note}.`),
  ]);
  const rows = /** @type {HTMLTableSectionElement} */ (find("#found-records tbody"));
  rows.replaceChildren();
  for (const { time, partition, offset, read_by, value, value_bytes } of records) {
    const row = rows.insertRow();
    const shown = value?.slice(0, SHOWN_CHARACTERS) ?? (value_bytes === null ? "(tombstone)" : `(${value_bytes} bytes)`);
    for (const text of [time ?? "", partition, offset, read_by.join(", ") || "no group", shown]) row.insertCell().textContent = `${text}`;
  }
  find("#found-records").hidden = !records.length;
}

find("#find-topic").addEventListener("focus", () => {
  find("#topic-names").replaceChildren(...(latest?.topics ?? []).map(({ name }) => new Option(name)));
});

find("#find").addEventListener("submit", async (event) => {
  event.preventDefault();
  const topic = encodeURIComponent(field("#find-topic").value.trim());
  const url = endpoint(`v1/topics/${topic}/find?${new URLSearchParams({ key: field("#find-key").value })}`);
  find("#found-records").hidden = true;
  showLines(find("#found"), ["Reading…"]);
  try {
    const answer = await (await fetch(url)).json();
    if (answer.detail) showLines(find("#found"), [answer.detail]);
    else showFound(answer);
  } catch (error) {
    showLines(find("#found"), [`The gateway does not answer: ${error}`]);
  }
});

find("#filter").addEventListener("input", () => latest && showTopics(latest.topics));

refresh();
