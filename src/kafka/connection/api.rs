//! The requests that Keyway sends, and the versions of each that it speaks.

use std::ops::RangeInclusive;

use kafka_protocol::{
    messages::*,
    protocol::{Decodable, Encodable, HeaderVersion},
};

pub trait Api: Encodable + HeaderVersion {
    type Response: Decodable + HeaderVersion;
    const KEY: ApiKey;
    const VERSIONS: RangeInclusive<i16>;
}

macro_rules! apis {
    ($($key:ident $versions:expr, $request:ty => $response:ty;)*) => {$(
        impl Api for $request {
            type Response = $response;
            const KEY: ApiKey = ApiKey::$key;
            const VERSIONS: RangeInclusive<i16> = $versions;
        }
    )*};
}

// Each range ends where a request changes its shape or meaning. Later versions of the transaction requests
// belong to another protocol (KIP-890), in which the coordinator raises the epoch at every EndTxn.
apis! {
    ApiVersions 0..=0, ApiVersionsRequest => ApiVersionsResponse;
    SaslHandshake 1..=1, SaslHandshakeRequest => SaslHandshakeResponse;
    SaslAuthenticate 0..=2, SaslAuthenticateRequest => SaslAuthenticateResponse;
    Metadata 4..=12, MetadataRequest => MetadataResponse;
    DescribeConfigs 1..=4, DescribeConfigsRequest => DescribeConfigsResponse;
    CreateTopics 2..=7, CreateTopicsRequest => CreateTopicsResponse;
    DeleteRecords 0..=2, DeleteRecordsRequest => DeleteRecordsResponse;
    InitProducerId 0..=4, InitProducerIdRequest => InitProducerIdResponse;
    Produce 3..=10, ProduceRequest => ProduceResponse;
    ListOffsets 2..=5, ListOffsetsRequest => ListOffsetsResponse;
    Fetch 4..=11, FetchRequest => FetchResponse;
    FindCoordinator 1..=2, FindCoordinatorRequest => FindCoordinatorResponse;
    AddPartitionsToTxn 0..=3, AddPartitionsToTxnRequest => AddPartitionsToTxnResponse;
    EndTxn 0..=3, EndTxnRequest => EndTxnResponse;
    DescribeProducers 0..=0, DescribeProducersRequest => DescribeProducersResponse;
    JoinGroup 2..=5, JoinGroupRequest => JoinGroupResponse;
    SyncGroup 1..=3, SyncGroupRequest => SyncGroupResponse;
    Heartbeat 1..=3, HeartbeatRequest => HeartbeatResponse;
    LeaveGroup 1..=2, LeaveGroupRequest => LeaveGroupResponse;
    OffsetCommit 2..=7, OffsetCommitRequest => OffsetCommitResponse;
    ListGroups 0..=5, ListGroupsRequest => ListGroupsResponse;
    DescribeGroups 0..=5, DescribeGroupsRequest => DescribeGroupsResponse;
    ConsumerGroupDescribe 0..=1, ConsumerGroupDescribeRequest => ConsumerGroupDescribeResponse;
    ShareGroupDescribe 1..=1, ShareGroupDescribeRequest => ShareGroupDescribeResponse;
    OffsetFetch 2..=5, OffsetFetchRequest => OffsetFetchResponse;
}
