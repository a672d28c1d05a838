//! Keys and tenants whose events wait in an overflow topic.

mod moves;
mod pace;
mod slow;

use serde_json::Value;

use crate::{moves::Deployment, support::eventually};

const DEFERRED_HEADER: &str = "keyway-deferred";

impl Deployment {
    pub async fn overflow(&self) -> Value {
        self.replicas[0]
            .admin(&format!("/v1/topics/{}/overflow", self.topic))
            .await
            .ok()
    }

    /// Waits until the overflow topic has been created.
    pub async fn can_defer(&self) {
        for replica in &self.replicas {
            eventually("keys can be deferred", async || {
                replica.metric("keyway_overflow_ready").await == 1.0
            })
            .await;
        }
    }

    /// Waits until the first queue in use is as wanted, and gives it.
    async fn queue(&self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let mut queue = Value::Null;
        eventually("the queue is as expected", async || {
            queue = self.overflow().await["queues"][0].clone();
            !queue.is_null() && is_wanted(&queue)
        })
        .await;
        queue
    }
}
