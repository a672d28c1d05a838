// Keys are the callers' data, so they only ever reach the page through textContent.

/**
 * @typedef {{key: string, partition: number, share: number, error: number}} HotKey
 * @typedef {{
 *   events: number, skew_ratio: number, shared_skew_ratio: number, hot_keys: HotKey[], remedy: ?string,
 *   remedy_warning?: string, lag_error?: string, window_seconds: number,
 *   diagnosis: {code: string, detail: string, advice: string},
 *   partitions: {partition: number, events: number, bytes: number, reachable: boolean, isolated: boolean,
 *     lag?: Record<string, number>}[],
 *   split_keys: {events: number, examples: {key: string, partitions: number[]}[]},
 *   history: {seconds_ago: number, events_per_second: number, skew_ratio: number}[],
 * }} Skew
 * @typedef {{
 *   owned_partitions: number[], duplicates: number, held_events: number, late_events: number,
 *   window_bytes: number, window_memory: number, last_rebuild_seconds: number, error: ?string,
 * }} Once
 * @typedef {{
 *   name: string, policy: string, fingerprint: string, paused: boolean, unavailable?: string,
 *   queued_bytes: number, once: ?Once, skew: Skew, move: ?Move,
 *   overflow: ?{error: ?string, queues: Queue[]},
 * }} Topic
 * @typedef {{
 *   reason: string, tenant: ?string, state: string, events: number, oldest_seconds: number, seconds_left: ?number,
 *   slowest_group: ?string, error: ?string,
 * }} Queue
 * @typedef {{
 *   state: string, from: ?string, to: string, reason: ?string,
 *   rounds?: {at: string, account: string}[], next_round?: string,
 *   partitions: {partition: number, state: string, unread: Record<string, number>}[],
 * }} Move
 * @typedef {{
 *   error: ?string,
 *   replicas: {name: string, version: string, last_seen_seconds: number, is_self: boolean, is_silent: boolean,
 *     wants: Record<string, string>}[],
 * }} Fleet
 * @typedef {{
 *   version: string, unready: ?string, reload_error: ?string, memory: {used: number, limit: number},
 *   kafka: {up: boolean, brokers: number[], last_error: ?{seconds_ago: number, error: string}},
 *   topics: Topic[], fleet: ?Fleet, errors: RecentError[],
 *   patterns: {name: string, running: number, max_topics: number}[],
 * }} Status
 * @typedef {{
 *   topic: string, code: string, count: number, at: string, seconds_ago: number, message: string, replica: string,
 * }} RecentError
 * @typedef {{status: string, key?: string, key_base64?: string, rule?: string, partition?: number,
 *   code?: string, topic?: string, records?: Routed[]}} Routed
 * @typedef {{
 *   places: {routing: string, rule: ?string, partitions: number[]}[], count: number, notes: string[],
 *   searched: {partition: number, from: number, whole: boolean}[], records: FoundRecord[], groups: {name: string}[],
 *   waiting?: {count: number, records: FoundRecord[]},
 * }} Found
 * @typedef {{partition: number, offset: number, time: ?string, value_bytes: ?number, value?: string, read_by: string[]}} FoundRecord
 * @typedef {{value: number, hot: boolean, label: string, title: string}} Bar
 */

const REFRESH_MS = 2000;
const SKEWED = 1.5;
const HISTORY_SLICES = 60;
const SHOWN_TOPICS = 12;
const SHOWN_CHARACTERS = 500;
const SHOWN_ERRORS = 8;
const ANSWER_TIMEOUT_MS = 4000;
const ERRORS_COUNT_FOR_SECONDS = 60;
// A group that commits every 30 s is at times this far behind, and nothing is wrong.
const BEHIND_SECONDS = 45;
const BEHIND_RECORDS = 100;

let answeredAt = "";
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

/** @type {(table: HTMLElement, cells: string[]) => HTMLElement} */
function addRow(table, cells) {
  const row = /** @type {HTMLTableSectionElement} */ (find("tbody", table)).insertRow();
  const labels = table.querySelectorAll("th");
  for (const [index, text] of cells.entries()) {
    Object.assign(row.insertCell(), { textContent: text, title: text }).dataset.label = labels[index].textContent ?? "";
  }
  return row;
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

/** @type {(name: string) => RecentError[]} */
const newErrors = (name) => (latest?.errors ?? []).filter((error) => error.topic === name && error.seconds_ago < ERRORS_COUNT_FOR_SECONDS);

/**
 * For each group, the partition on which it has most left, and how many seconds of that partition's traffic that is.
 * @type {(skew: Skew) => {group: string, partition: number, records: number, seconds: number, isBehind: boolean}[]}
 */
function lags({ partitions, window_seconds }) {
  const all = partitions.flatMap(({ partition, events, lag }) => Object.entries(lag ?? {}).map(([group, records]) => {
    const seconds = (records * window_seconds) / Math.max(events, 1);
    return { group, partition, records, seconds, isBehind: records > BEHIND_RECORDS && seconds > BEHIND_SECONDS };
  }));
  all.sort((a, b) => b.records - a.records);
  const seen = new Set();
  return all.filter(({ group }) => !seen.has(group) && seen.add(group));
}

/** @type {(card: ParentNode, skew: Skew) => void} */
function showLag(card, skew) {
  const worst = lags(skew);
  const line = find(".lag", card);
  showLines(line, [
    skew.lag_error && `The consumers' lag is unknown: ${skew.lag_error}.`,
    ...worst.slice(0, 3).map(({ group, partition, records }) => (
      records ? `The group ${JSON.stringify(group)} has ${counted(records, "record")} left on partition ${partition}.` : `The group ${JSON.stringify(group)} has read everything.`
    )),
  ]);
  line.classList.toggle("bad", worst.some((lag) => lag.isBehind));
  find(".lag-panel", card).hidden = !worst.length;
  const labelEvery = Math.ceil(skew.partitions.length / 16);
  drawBars(find(".lags", card), skew.partitions.map(({ partition, lag }) => {
    const value = Math.max(0, ...Object.values(lag ?? {}));
    const hot = worst.some((left) => left.isBehind && left.partition === partition);
    return { value, hot, label: partition % labelEvery ? "" : String(partition), title: `Partition ${partition}: ${counted(value, "record")}` };
  }));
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
    [newErrors(name).length, "errors"],
    [lags(skew).some((lag) => lag.isBehind), "consumers behind"],
    [move && move.state !== "settled", move?.state === "moving" ? "moving" : "move waits"],
    [overflow?.queues.length, "deferring"],
    [overflow?.error, "cannot defer"],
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

/** @type {(topic: Topic) => HTMLElement} */
function card(topic) {
  const { name, policy, fingerprint, unavailable, queued_bytes, once, skew, move, overflow } = topic;
  const made = find("section", document.importNode(/** @type {HTMLTemplateElement} */ (find("#card")).content, true));
  made.dataset.topic = name;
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
  // A message can hold a key, whose backticks are its own.
  find(".errors", made).textContent = newErrors(name).map(({ count, code, message }) => `${count} ${code}: ${message}`).join("\n");
  showLag(made, skew);
  showLines(find(".rounds", made), [
    ...(move?.rounds ?? []).slice(-2).map(({ at, account }) => `Balanced at ${new Date(at).toLocaleTimeString()}: ${account}.`),
    move?.next_round && `A round is due: ${move.next_round}.`,
  ]);
  // A topic that has never been available has no routing to move from.
  if (move && !(unavailable && move.from === null)) showMove(find(".move", made), move);
  find(".panels", made).hidden = skew.history.every((moment) => moment.events_per_second === 0) && skew.events === 0;
  drawCharts(made, skew, advice !== "");
  for (const { key, partition, share, error } of skew.hot_keys.slice(0, 5)) {
    addRow(find(".keys", made), [key, String(partition), percent(share) + (error >= 0.0005 ? ` +${percent(error)}` : "")]);
  }
  find(".remedy", made).hidden = !skew.remedy || (move !== null && move.state !== "settled");
  showLines(find(".remedy figcaption", made), ["Paste this into the topic's settings, once Kafka has that many partitions. Without `moves`, pause the topic first.", skew.remedy_warning]);
  find(".remedy pre", made).textContent = skew.remedy;
  return made;
}

/** @type {(lines: (?string | undefined)[]) => void} */
const showNotice = (lines) => showLines(find("#notice"), lines);

/** @type {(fleet: ?Fleet) => void} */
function showFleet(fleet) {
  find("#fleet").hidden = !fleet;
  find("#fleet tbody").replaceChildren();
  for (const { name, version, last_seen_seconds, is_self, is_silent, wants } of fleet?.replicas ?? []) {
    const differences = Object.entries(wants).map(([topic, fingerprint]) => `${topic} wants ${fingerprint}`).join(", ");
    addRow(find("#fleet"), [is_self ? `${name} (this one)` : name, version, `${Math.round(last_seen_seconds)} s ago`, differences || "as in force"])
      .classList.toggle("silent", is_silent);
  }
  showLines(find("#scope"), [fleet
    ? `Loads and keys are those of ${counted(fleet.replicas.length, "replica")} together.`
    : "Loads and keys are this replica's alone. With `fleet`, they are added up over all replicas."]);
}

/**
 * Taking an element out of the page ends a selection in it. So the part of a card that has the selection stays where it
 * is, and everything around it is replaced.
 * @type {(cards: HTMLElement[]) => void}
 */
function showCards(cards) {
  const selection = getSelection();
  const parts = selection?.isCollapsed === false ? [...document.querySelectorAll("#topics > section > *")] : [];
  const kept = parts.find((part) => part.contains(selection?.anchorNode ?? null));
  const old = kept?.parentElement;
  const index = cards.findIndex((made) => made.dataset.topic === old?.dataset.topic);
  if (!kept || !old || index < 0) return find("#topics").replaceChildren(...cards);
  replaceAround(kept, [...cards[index].children], [...old.children].indexOf(kept));
  replaceAround(old, cards, index);
}

/** @type {(kept: Element, siblings: Element[], index: number) => void} */
function replaceAround(kept, siblings, index) {
  for (const other of Array.from(kept.parentElement?.children ?? [])) if (other !== kept) other.remove();
  kept.before(...siblings.slice(0, index));
  kept.after(...siblings.slice(index + 1));
}

/** @type {(errors: RecentError[]) => void} */
function showErrors(errors) {
  const selection = getSelection();
  if (selection?.isCollapsed === false && find("#errors").contains(selection.anchorNode)) return;
  const filter = field("#filter").value.trim().toLowerCase();
  const matching = errors.filter(({ topic }) => topic.toLowerCase().includes(filter));
  find("#errors").hidden = !matching.length;
  find("#errors tbody").replaceChildren();
  for (const { at, topic, count, replica, code, message } of matching.slice(0, SHOWN_ERRORS)) {
    addRow(find("#errors"), [new Date(at).toLocaleTimeString(), topic || "(not configured)", `${count}`, replica, `${code}: ${message}`]);
  }
}

/** @type {(topics: Topic[]) => void} */
function showTopics(topics) {
  const filter = field("#filter").value.trim().toLowerCase();
  const matching = topics.filter((topic) => topic.name.toLowerCase().includes(filter));
  const sorted = matching.toSorted((a, b) => trouble(a).rank - trouble(b).rank || b.skew.events - a.skew.events);
  showCards(sorted.slice(0, SHOWN_TOPICS).map(card));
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
    kafka.last_error && (!kafka.up || kafka.last_error.seconds_ago < ERRORS_COUNT_FOR_SECONDS)
      ? `Kafka's last error, ${kafka.last_error.seconds_ago} s ago: ${kafka.last_error.error}` : null,
    ...(fleet?.replicas ?? []).map(({ name, is_silent }) => (is_silent ? `The replica ${name} is silent, so its loads and errors are missing here.` : null)),
  ]);
  showFleet(fleet);
  showErrors(status.errors);
  showTopics(topics);
  const chosen = field("#topic").value;
  const names = [...new Set([...topics.map((topic) => topic.name), chosen])].filter(Boolean).sort();
  if (find("#topic").dataset.names !== String(names)) {
    find("#topic").dataset.names = String(names);
    find("#topic").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
}

/**
 * Nothing may look healthy that is only the last thing known.
 * @type {(cause: ?string) => void}
 */
function showStale(cause) {
  document.body.classList.toggle("stale", cause !== null);
  showLines(find("#stale"), [cause, cause && answeredAt && `What is shown below is from ${answeredAt}.`]);
  for (const badge of cause ? document.querySelectorAll(".badge") : []) showBadge(/** @type {HTMLElement} */ (badge), "unknown", "");
}

async function refresh() {
  try {
    const url = endpoint(`v1/status?${new URLSearchParams({ filter: field("#filter").value.trim() })}`);
    const response = await fetch(url, { signal: AbortSignal.timeout(ANSWER_TIMEOUT_MS) });
    const body = await response.json();
    if (response.ok) {
      answeredAt = new Date().toLocaleTimeString();
      show(body);
    }
    showStale(response.ok ? null : body.detail);
  } catch (error) {
    showStale(`The gateway does not answer: ${error}`);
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
function showFound({ places, searched, count, records, notes, groups, waiting }) {
  showLines(find("#found"), [
    ...places.map(({ routing, rule, partitions }) => (
      `Routing ${routing.replace("_", " ")}: ${rule ? `partition ${partitions}, by \`${rule}\`` : "any partition"}.`
    )),
    ...searched.map(({ partition, from, whole }) => (
      whole ? null : `Partition ${partition} was read only from offset ${from}; \`keyway find\` can read more.`
    )),
    `Found ${counted(count, "record")}${count > records.length ? `, of which these are the last ${records.length}` : ""}.`,
    waiting?.count ? `Deferred, and not copied yet: ${counted(waiting.count, "record")}.` : null,
    ...groups.map(({ name }) => {
      const unread = records.filter(({ read_by }) => !read_by.includes(name)).length;
      return unread ? `The group ${JSON.stringify(name)} has not read ${unread} of them.` : null;
    }),
    ...notes.map((note) => `Note: ${note}.`),
  ]);
  find("#found-records tbody").replaceChildren();
  const all = [...records, ...(waiting?.records ?? [])];
  for (const [index, { time, partition, offset, read_by, value, value_bytes }] of all.entries()) {
    const cut = value && value.length > SHOWN_CHARACTERS ? `${value.slice(0, SHOWN_CHARACTERS)}…` : value;
    const shown = cut ?? (value_bytes === null ? "(tombstone)" : `(${value_bytes} bytes)`);
    const place = index < records.length ? [`${partition}`, `${offset}`] : ["deferred", ""];
    addRow(find("#found-records"), [time ?? "", ...place, read_by.join(", ") || "no group", shown]);
  }
  find("#found-records").hidden = !all.length;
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

find("#filter").addEventListener("input", () => latest && !document.body.classList.contains("stale") && show(latest));

refresh();
