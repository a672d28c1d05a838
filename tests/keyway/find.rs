//! `keyway find`, and the same on the admin port.

use serde_json::{Value, json};

use crate::{
    moves::{Deployment, commit},
    schemas::{Registry, order},
    support::{
        Ran, assert_contains, binary,
        cluster::Cluster,
        eventually,
        gateway::{Gateway, Reply},
        run,
    },
};

fn find(gateway: &Gateway, topic: &str, arguments: &str) -> Ran {
    run(binary()
        .args(["find", "--topic", topic, "--config"])
        .arg(gateway.path("keyway.yaml"))
        .args(arguments.split(' ')))
}

fn find_json(gateway: &Gateway, topic: &str, arguments: &str) -> Value {
    let ran = find(gateway, topic, &format!("--json {arguments}"));
    serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{}", ran.err))
}

fn each(list: &Value, member: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[member].clone())
        .collect()
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_moved_key_is_found_in_both_its_partitions_and_no_other_is_read() {
    let on = |partition| {
        let rules =
            format!("[{{name: vip, when: {{key: {{equals: hot}}}}, partition: {partition}}}]");
        format!(
            "partitions: 3, routing: {{policy: rules, rules: {rules}, otherwise: {{partition: 0}}}}, moves: {{groups: []}}"
        )
    };
    let deployment = Deployment::start(Cluster::shared().await, 3, 1, &on(0)).await;
    let (gateway, topic) = (&deployment.replicas[0], &deployment.topic);
    for (key, value) in [("hot", "1"), ("cold", "2"), ("hot", "3")] {
        gateway.post(&deployment.events(key), value).await.ok();
    }
    deployment.reload(&on(2)).await;
    deployment.settled().await;
    gateway
        .post(&deployment.events("hot"), "four\u{1b}[2J")
        .await
        .ok();
    commit(&deployment, &[1]).await;

    let found = find_json(gateway, topic, "hot");
    assert_eq!(
        each(&found["places"], "routing"),
        json!(["earlier", "in_force"])
    );
    assert_eq!(each(&found["searched"], "partition"), json!([0, 2]));
    assert_eq!(each(&found["records"], "offset"), json!([0, 2, 0]));
    assert_eq!(each(&found["records"], "read_by"), json!([[topic], [], []]));

    let text = find(gateway, topic, "hot").out;
    assert_contains(
        &text,
        "The routing in force puts the key in partition 2, by `vip`.",
    );
    assert_contains(
        &text,
        "has not read 2 of them, the first at offset 2 of partition 0.",
    );
    assert_contains(&text, r"four\u{1b}[2J");

    let bounded = find(gateway, topic, "hot --last 1 --limit 1").out;
    assert_contains(&bounded, "Partition 0 was read only from offset 2");
    assert_contains(&bounded, "Found 2 records, of which these are the last 1.");
    assert_eq!(
        (
            find(gateway, topic, "nobody").code,
            find(gateway, "other", "hot").code
        ),
        (1, 2)
    );

    // Without `auth`, the admin port shows no values.
    let shown = gateway
        .admin(&format!("/v1/topics/{topic}/find?key=hot"))
        .await
        .ok();
    assert_eq!(each(&shown["records"], "value"), json!([null, null, null]));
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_admin_finds_a_numeric_key_and_sees_its_avro_value_decoded() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(4).await;
    let (registry, _host) = Registry::alone().await;
    registry
        .register(&format!("{topic}-value"), "AVRO", order(&[]))
        .await;
    let settings = format!(
        "schema_registry: {{url: '{}'}}\n\
         auth: {{tokens: [{{name: ops, token: ops, admin: true}}, {{name: shop, token: shop, topics: ['*']}}]}}\n\
         topics: {{{topic}: {{partitions: 4, key: '{{/id}}', key_encoding: long, schema: {{value: {{}}}}}}}}",
        registry.url
    );
    let gateway = cluster.gateway(&settings).await;
    eventually("the event is written", async || {
        Reply::of(
            gateway
                .request(&format!("{topic}/events"), r#"{"id":"-7"}"#)
                .bearer_auth("shop"),
        )
        .await
        .status
            == 200
    })
    .await;
    let ask = async |token| {
        Reply::of(
            gateway
                .client
                .get(gateway.admin_url(&format!("/v1/topics/{topic}/find?key=-7")))
                .bearer_auth(token),
        )
        .await
    };
    assert_eq!(
        each(&ask("ops").await.ok()["records"], "value"),
        json!([r#"{"id":"-7"}"#])
    );
    ask("shop").await.refused(403, "forbidden", "admin");
    assert_eq!(find_json(&gateway, &topic, "-7")["count"], 1);
    assert_eq!(find(&gateway, &topic, "seven").code, 2);
}
