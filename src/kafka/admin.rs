//! Questions to the cluster. Each call blocks, for its whole timeout while brokers are down.

use std::{cell::Cell, collections::BTreeMap, ffi::c_int, ptr, slice, time::Duration};

use rdkafka::{
    bindings::{self as rd, rd_kafka_admin_op_t as Operation, rd_kafka_resp_err_t as ErrorCode},
    client::Client,
};

use super::{
    Address, ClientSettings, Partition, TopicFacts,
    client::{self, Context, c_string, text},
};

pub struct Admin {
    client: Client<Context<()>>,
    timeout: Duration,
    source: u64,
    /// The broker that last answered. librdkafka's own choice would stay with one that is frozen.
    broker: Cell<Option<i32>>,
}

/// Frees a librdkafka object at the end of a scope.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: each `Owned` is made from a new object and its own destructor.
            unsafe { self.1(self.0) }
        }
    }
}

/// # Safety
/// `get` returns an array whose length it stores, and which lives for `'a`.
unsafe fn array<'a, T>(get: impl FnOnce(*mut usize) -> *const T) -> &'a [T] {
    let mut count = 0;
    let start = get(&mut count);
    // SAFETY: as the caller promises.
    if start.is_null() {
        &[]
    } else {
        unsafe { slice::from_raw_parts(start, count) }
    }
}

impl Admin {
    pub fn new(connection: &ClientSettings, timeout: Duration) -> anyhow::Result<Self> {
        Ok(Self {
            client: client::open(connection)?,
            timeout,
            source: connection.identity,
            broker: Cell::new(None),
        })
    }

    pub fn topic_names(&self) -> Result<Vec<String>, String> {
        let metadata = self
            .client
            .fetch_metadata(None, self.timeout)
            .map_err(|error| self.explain(error.to_string()))?;
        Ok(metadata
            .topics()
            .iter()
            .map(|topic| topic.name().to_owned())
            .collect())
    }

    pub fn brokers(&self) -> Result<Vec<i32>, String> {
        let mut metadata = ptr::null();
        // SAFETY: the client is live, and the answer is copied before it is freed. No topic is asked for.
        let (mut brokers, answered): (Vec<_>, _) = unsafe {
            let code = rd::rd_kafka_metadata(
                self.client.native_ptr(),
                0,
                ptr::null_mut(),
                &mut metadata,
                self.timeout.as_millis() as c_int,
            );
            let answer = metadata
                .as_ref()
                .ok_or_else(|| self.explain(client::describe(code)))?;
            let listed =
                (0..answer.broker_cnt as usize).map(|index| (*answer.brokers.add(index)).id);
            let copied = (listed.collect(), answer.orig_broker_id);
            rd::rd_kafka_metadata_destroy(metadata);
            copied
        };
        brokers.sort_unstable();
        self.broker.set(
            brokers
                .contains(&answered)
                .then_some(answered)
                .or(fastrand::choice(brokers.clone())),
        );
        Ok(brokers)
    }

    /// Each topic's partitions, or why it cannot be used. With `to_write`, the right to write is probed too.
    pub fn topics(
        &self,
        names: &[String],
        to_write: bool,
    ) -> Result<BTreeMap<String, Result<TopicFacts, String>>, String> {
        let names: Vec<_> = names.iter().map(|name| c_string(name)).collect();
        let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: the names outlive the call that copies them, and descriptions live as long as the event.
        unsafe {
            let topics =
                rd::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            let topics = Owned(topics, rd::rd_kafka_TopicCollection_destroy);
            let event = self.ask(
                Operation::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS,
                |client, options, queue| {
                    client::take_error(
                        rd::rd_kafka_AdminOptions_set_include_authorized_operations(
                            options,
                            to_write.into(),
                        ),
                    )
                    .ok();
                    rd::rd_kafka_DescribeTopics(client, topics.0, options, queue);
                },
            )?;
            let described =
                array(|count| rd::rd_kafka_DescribeTopics_result_topics(event.0, count));
            Ok(described
                .iter()
                .map(|&topic| {
                    (
                        text(rd::rd_kafka_TopicDescription_name(topic)),
                        facts(topic, self.source),
                    )
                })
                .collect())
        }
    }

    pub fn topic(&self, name: &str) -> Result<TopicFacts, String> {
        self.topics(&[name.to_owned()], false)?
            .remove(name)
            .unwrap_or(Err("Kafka does not describe it".into()))
    }

    /// The settings of those topics that let the gateway read them.
    pub fn settings(
        &self,
        names: &[String],
    ) -> Result<BTreeMap<String, BTreeMap<String, String>>, String> {
        // SAFETY: the resources outlive the call that copies them, and entries live as long as the event.
        unsafe {
            let new = |name: &String| {
                rd::rd_kafka_ConfigResource_new(
                    rd::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC,
                    c_string(name).as_ptr(),
                )
            };
            let resources: Vec<_> = names
                .iter()
                .map(|name| Owned(new(name), rd::rd_kafka_ConfigResource_destroy))
                .collect();
            let mut pointers: Vec<_> = resources.iter().map(|resource| resource.0).collect();
            let event = self.ask(
                Operation::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS,
                |client, options, queue| {
                    rd::rd_kafka_DescribeConfigs(
                        client,
                        pointers.as_mut_ptr(),
                        pointers.len(),
                        options,
                        queue,
                    );
                },
            )?;
            let entry = |&entry: &_| {
                (
                    text(rd::rd_kafka_ConfigEntry_name(entry)),
                    text(rd::rd_kafka_ConfigEntry_value(entry)),
                )
            };
            let described =
                array(|count| rd::rd_kafka_DescribeConfigs_result_resources(event.0, count)).iter();
            let readable = described.filter(|&&topic| {
                rd::rd_kafka_ConfigResource_error(topic) == ErrorCode::RD_KAFKA_RESP_ERR_NO_ERROR
            });
            let settings = |topic| {
                array(|count| rd::rd_kafka_ConfigResource_configs(topic, count))
                    .iter()
                    .map(entry)
                    .collect()
            };
            Ok(readable
                .map(|&topic| {
                    (
                        text(rd::rd_kafka_ConfigResource_name(topic)),
                        settings(topic),
                    )
                })
                .collect())
        }
    }

    fn ask(
        &self,
        operation: Operation,
        send: impl FnOnce(
            *mut rd::rd_kafka_t,
            *mut rd::rd_kafka_AdminOptions_t,
            *mut rd::rd_kafka_queue_t,
        ),
    ) -> Result<Owned<rd::rd_kafka_event_t>, String> {
        let (client, timeout) = (self.client.native_ptr(), self.timeout.as_millis() as c_int);
        client::poll(&self.client);
        if self.broker.get().is_none() {
            self.brokers()?;
        }
        // SAFETY: the client is live, and each object is used within the scope that owns it.
        unsafe {
            let queue = Owned(rd::rd_kafka_queue_new(client), rd::rd_kafka_queue_destroy);
            let options = Owned(
                rd::rd_kafka_AdminOptions_new(client, operation),
                rd::rd_kafka_AdminOptions_destroy,
            );
            rd::rd_kafka_AdminOptions_set_request_timeout(options.0, timeout, ptr::null_mut(), 0);
            if let Some(broker) = self.broker.get() {
                rd::rd_kafka_AdminOptions_set_broker(options.0, broker, ptr::null_mut(), 0);
            }
            send(client, options.0, queue.0);
            let event = Owned(
                rd::rd_kafka_queue_poll(queue.0, timeout + 1000),
                rd::rd_kafka_event_destroy,
            );
            match (!event.0.is_null()).then(|| rd::rd_kafka_event_error(event.0)) {
                Some(ErrorCode::RD_KAFKA_RESP_ERR_NO_ERROR) => Ok(event),
                Some(_) => Err(self.explain(text(rd::rd_kafka_event_error_string(event.0)))),
                None => Err(self.explain("no answer".into())),
            }
        }
    }

    /// A timeout says little; the error behind it says what to fix.
    fn explain(&self, symptom: String) -> String {
        self.broker.set(None);
        client::poll(&self.client);
        let last = self.client.context().health.last_error();
        last.filter(|(when, _)| jiff::Timestamp::now().duration_since(*when).as_secs() < 60)
            .map_or(symptom, |(_, cause)| cause)
    }
}

/// # Safety
/// `topic` is a live description.
unsafe fn facts(
    topic: *const rd::rd_kafka_TopicDescription_t,
    source: u64,
) -> Result<TopicFacts, String> {
    // SAFETY: everything read here belongs to the description.
    unsafe {
        let error = rd::rd_kafka_TopicDescription_error(topic);
        match if error.is_null() {
            ErrorCode::RD_KAFKA_RESP_ERR_NO_ERROR
        } else {
            rd::rd_kafka_error_code(error)
        } {
            ErrorCode::RD_KAFKA_RESP_ERR_NO_ERROR => {}
            ErrorCode::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART => {
                return Err("it does not exist in Kafka".into());
            }
            ErrorCode::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED => {
                return Err(
                    "the gateway's Kafka user lacks the Describe and Write rights on it".into(),
                );
            }
            other => return Err(client::describe(other)),
        }
        let rights =
            array(|count| rd::rd_kafka_TopicDescription_authorized_operations(topic, count));
        if !rights.is_empty()
            && !rights.contains(&rd::rd_kafka_AclOperation_t::RD_KAFKA_ACL_OPERATION_WRITE)
        {
            return Err("the gateway's Kafka user lacks the Write right on it".into());
        }
        let ids = |nodes: &[*const rd::rd_kafka_Node_t]| {
            nodes
                .iter()
                .map(|&node| rd::rd_kafka_Node_id(node))
                .collect()
        };
        let mut described =
            array(|count| rd::rd_kafka_TopicDescription_partitions(topic, count)).to_vec();
        described.sort_by_key(|&partition| rd::rd_kafka_TopicPartitionInfo_partition(partition));
        let mut brokers = BTreeMap::new();
        let partitions = described.into_iter().map(|partition| {
            let leader = rd::rd_kafka_TopicPartitionInfo_leader(partition);
            let replicas =
                array(|count| rd::rd_kafka_TopicPartitionInfo_replicas(partition, count));
            // A broker that is down is listed without an address.
            for &node in replicas
                .iter()
                .chain([&leader])
                .filter(|node| !node.is_null() && rd::rd_kafka_Node_port(**node) > 0)
            {
                let address = || Address {
                    host: text(rd::rd_kafka_Node_host(node)).into(),
                    port: rd::rd_kafka_Node_port(node),
                };
                brokers
                    .entry(rd::rd_kafka_Node_id(node))
                    .or_insert_with(address);
            }
            Partition {
                leader: (!leader.is_null())
                    .then(|| rd::rd_kafka_Node_id(leader))
                    .filter(|id| brokers.contains_key(id)),
                replicas: ids(replicas),
                in_sync: ids(array(|count| {
                    rd::rd_kafka_TopicPartitionInfo_isr(partition, count)
                })),
            }
        });
        let id = rd::rd_kafka_TopicDescription_topic_id(topic);
        Ok(TopicFacts {
            id: text(rd::rd_kafka_Uuid_base64str(id)),
            partitions: partitions.collect(),
            brokers,
            source,
        })
    }
}
