"""Real consumers see each key in order."""

import pytest
import requests
from conftest import BROKERS, JAVA, ROOT, jars, new_topic, run


@pytest.mark.parametrize("consumer", ["spring", "parallel"])
def test_each_key_is_handled_in_order_and_placed_as_spring_does(gateway, consumer):
    topic = new_topic()
    url = gateway({topic: {"partitions": 12}}).url + f"/v1/topics/{topic}/records"
    for number in range(40):
        answer = requests.post(url, json={"records": [{"key": f"clé-{key}", "value": number} for key in range(50)]})
    # Each needs its own version of Kafka's client, so the one that runs comes first.
    spring = jars("spring", "org.springframework.kafka:spring-kafka:4.2.0")
    parallel = jars("parallel", "io.confluent.parallelconsumer:parallel-consumer-core:0.5.3.3")
    libraries = f"{spring}:{parallel}" if consumer == "spring" else f"{parallel}:{spring}"
    output = run(*JAVA, "-cp", libraries, ROOT / "tests/interop/Consumers.java", BROKERS, topic, 2000, consumer)
    lines = [line.split() for line in output.splitlines()]
    for key in range(50):
        handled = [int(line[2]) for line in lines if line[:2] == ["handled", f"clé-{key}"] and line[2] != "-"]
        assert handled == list(range(40))
    placed = [int(line[1]) for line in lines if line[:1] == ["placed"]]
    assert consumer != "spring" or placed == [result["partition"] for result in answer.json()["results"]]
