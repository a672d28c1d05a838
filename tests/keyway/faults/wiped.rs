//! A cluster that is wiped and started again at the same address, under the same cluster id.

use rdkafka::admin::{NewTopic, TopicReplication};

use crate::support::{
    cluster::{Cluster, LoneBroker},
    eventually,
    gateway::Gateway,
};

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_producer_id_does_not_outlive_its_cluster() {
    let turn = Cluster::alone().await;
    let broker = LoneBroker::start(&turn);
    let create_topic = async || {
        broker
            .cluster()
            .create(NewTopic::new("t", 1, TopicReplication::Fixed(1)))
            .await
    };
    let write = async |gateway: &Gateway, value: &str| {
        let is_written = async || gateway.post("t/events?key=k", value).await.status == 200;
        eventually("the event is acknowledged", is_written).await;
    };
    let settings = "topics: {t: {partitions: 1}}";
    create_topic().await;
    let survivor = broker.cluster().gateway(settings).await;
    write(&survivor, "wiped").await;

    broker.run("stop");
    broker.run("start");
    create_topic().await;
    // This gateway is given the id that the survivor had, and the two then count the same sequence numbers.
    let newcomer = broker.cluster().gateway(settings).await;
    let mut acknowledged = Vec::new();
    for number in 0..20 {
        for (name, gateway) in [("newcomer", &newcomer), ("survivor", &survivor)] {
            let value = format!("{name}-{number}");
            write(gateway, &value).await;
            acknowledged.push(value);
        }
    }

    assert_eq!(broker.cluster().values("t"), acknowledged);
}
