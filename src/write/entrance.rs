//! Takes a request through an entrance, which sorts its events among the topics that they name.

use futures_util::{StreamExt, stream};

use super::{
    claim::{self, Claim},
    pipeline::{AdmitAll, Context, Pipeline, Refused, Sorted, is_about_one_destination},
    prepare::{Preparation, Prepared},
};
use crate::{
    formats::RequestSchemas,
    model::{Events, RequestError, quote, reject},
    server::gateway::WhenMissing,
};

const DESTINATIONS_STARTED_AT_ONCE: usize = 8;

/// A request's events on their way from the entrance to their destinations.
struct Sorting {
    sorted: Sorted,
    /// Holds the bytes that `sorted` points into.
    source: Events,
    /// Whether the entrance has a dead-letter topic for what a destination refuses.
    sets_aside: bool,
    refused: Vec<Refused>,
}

impl Preparation<'_> {
    /// The first is the entrance's own part, which has its dead letters.
    pub(super) async fn through_entrance(
        &self,
        claim: Claim,
    ) -> Result<Vec<Prepared>, RequestError> {
        let mut sorted = Sorted::default();
        let decode = |pipeline: &Pipeline, context: &Context| {
            let events;
            (events, sorted) = pipeline.decode_and_sort(self.content, context)?;
            Ok(events)
        };
        let mut entrance = self.decode(claim, decode).await?;
        let served = entrance.placed.served.clone();
        let mut sorting = Sorting {
            sorted,
            source: std::mem::take(&mut entrance.placed.events),
            sets_aside: served.pipeline.has_dead_letters(),
            refused: Vec::new(),
        };
        entrance.permit.cover_events(&sorting.source)?;

        let mut prepared = Vec::new();
        for (name, claim) in self.claim_destinations(&mut sorting).await? {
            prepared.push(self.prepare_destination(&name, claim, &mut sorting).await?);
        }

        let context = self.context(&[], &AdmitAll, RequestSchemas::NONE);
        entrance.placed.events =
            served
                .pipeline
                .finish_entrance(sorting.source, sorting.refused, &context)?;
        // The destinations have their own copies. If the entrance were still charged for the body, one destination
        // that is stuck would use up the share of all that come this way.
        entrance.permit = served.topic().take_memory(0)?;
        prepared.insert(0, self.check(entrance)?);
        Ok(prepared)
    }

    /// Starts the destinations that do not run. Where the request may go on without one, its messages are refused.
    async fn claim_destinations(
        &self,
        sorting: &mut Sorting,
    ) -> Result<Vec<(String, Claim)>, RequestError> {
        let sorted = &sorting.sorted;
        let names: Vec<_> = sorted.topics().map(str::to_owned).collect();
        for name in &names {
            let allowed = self.access.check(name);
            allowed.map_err(|error| error.at_event(sorted.first_message(name)))?;
        }
        let claims = stream::iter(names.clone())
            .map(|name| async move { self.claim_destination(&name).await });
        let claims: Vec<_> = claims
            .buffered(DESTINATIONS_STARTED_AT_ONCE)
            .collect()
            .await;

        let goes_on = sorting.sets_aside || self.options.stream.is_some();
        let mut claimed = Vec::new();
        for (name, claim) in names.into_iter().zip(claims) {
            match claim {
                Ok(claim) => claimed.push((name, claim)),
                Err(error) if goes_on && is_about_one_destination(&error) => {
                    sorting.refused.extend(sorted.refuse_all(&name, &error))
                }
                Err(error) => return Err(error.at_event(sorted.first_message(&name))),
            }
        }
        Ok(claimed)
    }

    async fn claim_destination(&self, name: &str) -> Result<Claim, RequestError> {
        match self.gateway.snapshot().loaded.entry_for(name) {
            None => reject!(
                Unroutable,
                "the destination {} matches no entry that may serve it",
                quote(name)
            ),
            Some(entry) if entry.settings.is_entrance() => {
                reject!(
                    Unroutable,
                    "the destination {} is an entrance itself",
                    quote(name)
                )
            }
            Some(_) => {}
        }
        claim::starting(
            self.gateway,
            name,
            self.options.passes_pause(),
            WhenMissing::Report,
        )
        .await
    }

    async fn prepare_destination(
        &self,
        name: &str,
        claim: Claim,
        sorting: &mut Sorting,
    ) -> Result<Prepared, RequestError> {
        let decode = |pipeline: &Pipeline, context: &Context| {
            // The entrance has already given the request's key to each event.
            let context = Context {
                key: None,
                ..*context
            };
            let refused = sorting.sets_aside.then_some(&mut sorting.refused);
            pipeline.decode_sorted(&sorting.sorted, &sorting.source, name, &context, refused)
        };
        let unchecked = self.decode(claim, decode).await?;
        self.check(unchecked)
    }
}
