// Sends four kinds of record with the generated client. Arguments: the gateway's URL and a topic.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { Configuration, type EventRecord, EventsApi, ProblemFromJSON, ResponseError } from "./keyway";

/** Sends again only what is not written, in order and with the same ids. */
async function send(api: EventsApi, topic: string, records: EventRecord[]): Promise<void> {
  let pending = records;
  for (let attempt = 0; attempt < 30; attempt++) {
    let seconds = 1;
    try {
      await api.sendRecords({ topic, records: { records: pending } });
      return;
    } catch (error) {
      if (error instanceof ResponseError && error.response.headers.get("Content-Type") === "application/problem+json") {
        const { code, detail, retryable, results } = ProblemFromJSON(await error.response.json());
        if (!retryable) throw new Error(detail);
        pending = pending.filter((_, index) => !["written", "skipped"].includes(results?.[index].status ?? ""));
        console.log(`${code}: ${pending.length} left`);
        seconds = Number(error.response.headers.get("Retry-After"));
      }
    }
    await sleep(1000 * seconds);
  }
  throw new Error(`${pending.length} records are still not written`);
}

const [basePath, topic] = process.argv.slice(2);
const values: EventRecord[] = [
  { value: { state: "paid" } },
  { valueText: "shipped" },
  { valueBase64: Buffer.from([0, 0xff]).toString("base64") },
  { tombstone: true },
];
const api = new EventsApi(new Configuration({ basePath, accessToken: process.env.KEYWAY_TOKEN }));
void send(api, topic, values.map((value) => ({ ...value, key: "order-1", id: randomUUID() })));
