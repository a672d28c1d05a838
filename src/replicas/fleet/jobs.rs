//! Finds the answers to what the core asks about a topic.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    Fleet, Gate,
    core::{Answer, Job, Question},
    routing_note,
};
use crate::{
    model::Queue,
    replicas::{
        moves::{self, GroupWatcher},
        overflow,
        owners::probe_transactional_id,
    },
    system,
    topics::ServedTopic,
};

/// It is dropped when the core no longer asks.
pub async fn run(
    fleet: Arc<Fleet>,
    served: Arc<ServedTopic>,
    gate: Arc<Gate>,
    name_in_fleet: String,
    number: u64,
    job: Job,
) {
    let registry = &fleet.registry;
    let metadata = &registry.metadata;
    let name = served.topic().name();
    let topic = served.topic().cached();
    let answer = |answer| {
        fleet.update(|state| {
            state
                .replica
                .on_answer(&name_in_fleet, number, answer, system::now())
        })
    };
    match job.question {
        Question::LastRouting => answer(Answer::LastRouting(
            routing_note::read(metadata, name).await,
        )),
        Question::NoteRouting(routing, _) => {
            routing_note::keep(metadata, topic.name(), &routing).await
        }
        Question::Groups(question) => {
            let watcher = GroupWatcher::new(metadata.clone(), topic.clone(), question);
            watcher.watch(|survey| answer(Answer::Groups(survey))).await
        }
        Question::PromptCommits { partitions, every } => {
            let transactional_id = probe_transactional_id(name, "move");
            moves::prompt_commits(metadata, name, &transactional_id, &partitions, every).await
        }
        Question::Cuts {
            version,
            partitions,
        }
        | Question::Ends {
            version,
            partitions,
        } => {
            let report = |cause| answer(Answer::Cuts(Err(cause)));
            let cuts = moves::read_cuts(metadata, &served, version, &partitions, report).await;
            answer(Answer::Cuts(Ok(cuts)));
        }
        Question::Owned { .. } => {
            let key = served.topic().key();
            let overflow = served
                .overflow
                .as_ref()
                .map(|overflow| overflow.topic.key());
            let mut known = BTreeSet::new();
            loop {
                let earlier = known.clone();
                let more = registry.producer.wait_for(move |partitions, now| {
                    let mut owned = partitions.written_only_here(key, now);
                    let queues = overflow
                        .map(|key| partitions.written_only_here(key, now))
                        .unwrap_or_default();
                    owned.extend(
                        Queue::all(u32::MAX)
                            .filter(|queue| queues.contains(&queue.partition()))
                            .map(Queue::number),
                    );
                    Some(owned).filter(|owned| !owned.is_subset(&earlier))
                });
                known.extend(more.await);
                answer(Answer::Owned(known.clone()));
            }
        }
        Question::Inherit(question) => {
            let report = |progress| answer(Answer::Inherit(progress));
            moves::inherit(
                metadata,
                &served,
                &question,
                &job.placings,
                job.next_offsets,
                report,
            )
            .await
        }
        Question::Copy(question) => {
            let report = |copied| answer(Answer::Copied(copied));
            // Boxed, or every job would carry room for it.
            Box::pin(overflow::copy(
                registry, &served, &gate, &question, job.copied, report,
            ))
            .await
        }
        Question::Tenant {
            queue,
            deferral,
            start,
            parts,
        } => answer(Answer::Tenant(
            overflow::read_tenant(metadata, &served, queue, deferral, start, &parts).await,
        )),
        Question::DeleteSpent(spent) => overflow::delete_spent(metadata, &served, &spent).await,
    }
}
