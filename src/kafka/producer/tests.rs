//! The fence on real Kafka. A test of the whole program cannot stall an owner at exactly this step.

use std::{collections::BTreeMap, fs, path::PathBuf, thread::sleep, time::Duration};

use rdkafka::{
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
};

use super::{Note, Record, Transactions, Verdict};
use crate::{
    config::{ConfigErrors, Kafka},
    kafka::{Admin, Assignment, ClientSettings, Group, Reader},
    model::{Event, Events},
};

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let patiently = |_| {
        sleep(Duration::from_millis(100));
        attempt()
    };
    (0..600)
        .find_map(patiently)
        .expect("it happens within a minute")
}

#[test]
#[ignore = "needs real Kafka: scripts/test"]
fn an_owner_that_has_lost_its_place_cannot_commit() {
    let brokers =
        fs::read_to_string(PathBuf::from(std::env::var("KAFKA_DIR").unwrap()).join("brokers"))
            .unwrap();
    let kafka = Kafka {
        brokers: vec![brokers.trim().into()],
        ..Kafka::default()
    };
    let (connection, name) = (
        ClientSettings::build(&kafka, &mut ConfigErrors::default()),
        format!("fence-{}", fastrand::u32(..)),
    );
    let creator: AdminClient<DefaultClientContext> = connection.settings().create().unwrap();
    let (topic, options) = (
        NewTopic::new(&name, 1, TopicReplication::Fixed(3)),
        AdminOptions::new(),
    );
    let created = creator.create_topics([&topic], &options);
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(created)
        .unwrap();
    let admin = Admin::new(&connection, Duration::from_secs(5)).unwrap();
    let facts = eventually(|| {
        admin
            .topic(&name)
            .ok()
            .filter(|facts| facts.partitions[0].leader.is_some())
    });
    let join = |member| {
        let group = Group::join(&connection, &name, &name, member).unwrap();
        (eventually(|| group.poll().unwrap().flatten()), group)
    };
    let write = |value: &[u8], assignment: &Assignment| {
        let mut transactions =
            eventually(|| Transactions::open(&connection, &name, &facts, &name, &name).ok());
        let mut batch = Events::default();
        let event = &Event {
            value: Some(batch.intern(value)),
            ..Event::default()
        };
        let waves = BTreeMap::from([(
            0,
            vec![Record {
                batch: &batch,
                event,
                added: &[],
            }],
        )]);
        let verdicts = transactions.write(&waves, |_, _| {
            facts.brokers.get(&facts.partitions[0].leader?).cloned()
        });
        assert!(matches!(verdicts.unwrap()[&0], Verdict::Written(_)));
        transactions.fence(
            vec![Note {
                partition: 0,
                offset: 0,
                text: String::new(),
            }],
            assignment,
        )?;
        transactions.commit()
    };

    let (former, group) = join("former");
    write(b"before", &former).unwrap();
    drop(group);
    let (current, _group) = join("current");
    assert!(format!("{:#}", write(b"stalled", &former).unwrap_err()).contains("UnknownMemberId"));
    write(b"after", &current).unwrap();

    let (reader, mut log) = (
        Reader::new(&connection, &name, "reader").unwrap(),
        Vec::new(),
    );
    reader
        .read(&reader.extents([0]).unwrap(), |record| {
            log.push(record.value().unwrap().to_vec())
        })
        .unwrap();
    assert_eq!(log, [&b"before"[..], b"after"]);
}
