"""Sends four kinds of record with the generated client. Arguments: the gateway's URL and a topic."""

import base64
import os
import sys
import time
import uuid

import urllib3
from keyway_client import ApiClient, ApiException, Configuration, EventRecord, EventsApi, Problem, Records


def send(api: EventsApi, topic: str, pending: list[EventRecord]) -> None:
    """Sends again only what is not written, in order and with the same ids."""
    for _ in range(30):
        try:
            api.send_records(topic, Records(records=pending))
            return
        except ApiException as error:
            problem = error.data
            if isinstance(problem, Problem):
                if not problem.retryable:
                    raise
                if problem.results:
                    answered = zip(pending, problem.results, strict=True)
                    pending = [record for record, result in answered if result.status not in ("written", "skipped")]
                print(f"{problem.code}: {len(pending)} left")
            time.sleep(int((error.headers or {}).get("Retry-After", 1)))
        except urllib3.exceptions.HTTPError:
            time.sleep(1)
    raise TimeoutError(f"{len(pending)} records are still not written")


if __name__ == "__main__":
    client = ApiClient(Configuration(host=sys.argv[1], access_token=os.environ.get("KEYWAY_TOKEN")))
    records = [
        EventRecord(key="order-1", id=str(uuid.uuid4()), value={"state": "paid"}),
        EventRecord(key="order-1", id=str(uuid.uuid4()), value_text="shipped"),
        EventRecord(key="order-1", id=str(uuid.uuid4()), value_base64=base64.b64encode(b"\x00\xff").decode()),
        EventRecord(key="order-1", id=str(uuid.uuid4()), tombstone=True),
    ]
    send(EventsApi(client), sys.argv[2], records)
