//! Admin requests that rdkafka lacks, and that Kafka's own tools would take seconds for.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use bytes::Bytes;
use kafka_protocol::{
    messages::{
        AlterClientQuotasRequest, AlterPartitionReassignmentsRequest, CreateAclsRequest,
        ElectLeadersRequest, RequestHeader, ResponseHeader,
        alter_client_quotas_request::{EntityData, EntryData, OpData},
        alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic},
        create_acls_request::AclCreation,
        elect_leaders_request::TopicPartitions,
    },
    protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes},
};

use super::cluster::Cluster;

/// Kafka's numbers for them.
#[derive(Clone, Copy)]
pub enum Resource {
    Topic = 2,
    Group = 3,
    TransactionalId = 5,
}

#[derive(Clone, Copy)]
pub enum Operation {
    All = 2,
    Read = 3,
    Write = 4,
    Describe = 8,
    DescribeConfigs = 10,
}

const PREFIXED: i8 = 4;
const ALLOW: i8 = 3;

fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}

impl Cluster {
    fn send<R: Request>(&self, request: &R, version: i16) -> R::Response {
        let mut frame = Vec::new();
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version);
        header
            .encode(&mut frame, R::header_version(version))
            .unwrap();
        request.encode(&mut frame, version).unwrap();
        let mut stream = TcpStream::connect(("127.0.0.1", self.ports(0)[0])).unwrap();
        stream
            .write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat())
            .unwrap();
        let mut length = [0; 4];
        stream.read_exact(&mut length).unwrap();
        let mut response = vec![0; u32::from_be_bytes(length) as usize];
        stream.read_exact(&mut response).unwrap();
        let mut response = Bytes::from(response);
        ResponseHeader::decode(&mut response, R::Response::header_version(version)).unwrap();
        R::Response::decode(&mut response, version).unwrap()
    }

    pub fn set_produce_quota(&self, client_id: &str, bytes_per_second: f64) {
        let entity = EntityData::default()
            .with_entity_type(text("client-id"))
            .with_entity_name(Some(text(client_id)));
        let operation = OpData::default()
            .with_key(text("producer_byte_rate"))
            .with_value(bytes_per_second);
        let entry = EntryData::default()
            .with_entity(vec![entity])
            .with_ops(vec![operation]);
        let response = self.send(
            &AlterClientQuotasRequest::default().with_entries(vec![entry]),
            1,
        );
        assert_eq!(response.entries[0].error_code, 0);
    }

    /// Once a resource has any ACL, everyone else is denied it.
    pub fn allow(&self, user: &str, operation: Operation, resource: Resource, prefix: &str) {
        let acl = AclCreation::default()
            .with_principal(text(&format!("User:{user}")))
            .with_host(text("*"))
            .with_permission_type(ALLOW)
            .with_operation(operation as i8)
            .with_resource_type(resource as i8)
            .with_resource_pattern_type(PREFIXED)
            .with_resource_name(text(prefix));
        assert_eq!(
            self.send(&CreateAclsRequest::default().with_creations(vec![acl]), 2)
                .results[0]
                .error_code,
            0
        );
    }

    /// Puts partition 0's replicas in this order, and says whether the first one then became the leader.
    pub fn elect(&self, topic: &str, replicas: [i32; 3]) -> bool {
        let partition =
            ReassignablePartition::default().with_replicas(Some(replicas.map(Into::into).into()));
        let reassigned = ReassignableTopic::default()
            .with_name(text(topic).into())
            .with_partitions(vec![partition]);
        self.send(
            &AlterPartitionReassignmentsRequest::default().with_topics(vec![reassigned]),
            0,
        );
        let elected = TopicPartitions::default()
            .with_topic(text(topic).into())
            .with_partitions(vec![0]);
        let response = self.send(
            &ElectLeadersRequest::default().with_topic_partitions(Some(vec![elected])),
            2,
        );
        response.replica_election_results[0].partition_result[0].error_code == 0
    }
}
