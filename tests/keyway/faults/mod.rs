//! Real Kafka under faults.

mod answers;
mod brokers;
mod slow;
mod suite;
mod volume;
mod wiped;

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn every_fault_once() {
    suite::run(suite::Length::Short).await;
}
