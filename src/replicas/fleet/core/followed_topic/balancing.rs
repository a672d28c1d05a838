//! A replica's part in balancing one topic: it reports its load by slice, and plans the next round.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Context, FollowedTopic, Observed};
use crate::{
    config::SliceTable,
    replicas::{
        balance::core::{Balancer, PERIOD_MS, Round},
        fleet::core::Record,
        moves::core::{Decision, RoundNote},
    },
    topics::TopicEntry,
};

/// By then every replica's report of the period before has been read.
const REPORTS_ARRIVE_IN_MS: i64 = 700;
const SLICE_RESTS_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Balancing {
    /// The period and the routing in force for which `round` was planned.
    planned_for: Option<(i64, u64)>,
    pub round: Option<Round>,
    table: Option<SliceTable>,
    moved_at: BTreeMap<usize, Instant>,
    pub wake_up: Option<Instant>,
}

impl Balancing {
    /// For a file that has changed.
    pub fn replan(&mut self) {
        self.planned_for = None;
    }
}

/// What a move is to put in force.
pub(super) struct Target {
    pub entry: Arc<TopicEntry>,
    pub round: Option<RoundNote>,
}

impl FollowedTopic {
    pub(super) fn follow_balance(
        &mut self,
        decision: &Decision,
        context: &Context,
        observed: &Observed,
    ) {
        if self.wanted.balance.is_none() {
            self.balancing = Balancing::default();
            return;
        }
        let now = context.now;
        if let Some(loads) = &observed.slices {
            let period = (now.epoch_ms + PERIOD_MS / 2) / PERIOD_MS - 1;
            self.reports.push(Record::Slices {
                replica: context.replica.to_owned(),
                topic: self.name.clone(),
                report: (period, loads.clone()),
            });
        }
        let into_period = now.epoch_ms % PERIOD_MS;
        let next = if into_period < REPORTS_ARRIVE_IN_MS {
            REPORTS_ARRIVE_IN_MS
        } else {
            PERIOD_MS
        };
        self.balancing.wake_up =
            Some(now.instant + Duration::from_millis((next - into_period + 1) as u64));

        let period = (now.epoch_ms - REPORTS_ARRIVE_IN_MS) / PERIOD_MS - 1;
        let planned_for = Some((period, decision.routing.version));
        if std::mem::replace(&mut self.balancing.planned_for, planned_for) == planned_for {
            return;
        }
        self.balancing.round = None;
        let Some(in_force) = self
            .pipeline(&decision.routing)
            .cloned()
            .filter(|_| self.wish().is(&decision.routing))
        else {
            return;
        };
        let (Some(table), Some(partitions)) = (&in_force.router.slices, in_force.router.partitions)
        else {
            return;
        };
        let state = &mut self.balancing;
        state
            .moved_at
            .retain(|_, at| now.instant < *at + SLICE_RESTS_FOR);
        match state.table.replace(table.clone()) {
            Some(earlier) if earlier.homes.len() == table.homes.len() => {
                let moved = (0..table.homes.len())
                    .filter(|&slice| earlier.homes[slice] != table.homes[slice]);
                state
                    .moved_at
                    .extend(moved.map(|slice| (slice, now.instant)));
            }
            _ => state.moved_at.clear(),
        }
        let balancer = Balancer {
            table,
            partitions,
            tolerance: self.entry.settings.routing.tolerance(),
            resting: &state.moved_at.keys().copied().collect(),
        };
        state.round = context
            .log
            .slice_history(&self.name)
            .and_then(|history| balancer.plan(history, period));
    }

    /// The file's routing. A balanced one keeps the table in force, or takes it one round further.
    pub(super) fn target(&self, current: Option<&Decision>, context: &Context) -> Target {
        let mut target = Target {
            entry: self.entry.clone(),
            round: None,
        };
        let Some(in_force) = current.map(|decision| &decision.routing) else {
            return target;
        };
        if let Some(round) = self
            .balancing
            .round
            .as_ref()
            .filter(|_| self.wish().is(in_force))
        {
            let at = jiff::Timestamp::from_second(context.now.epoch_ms / 1000).unwrap_or_default();
            target.entry = self.entry.with_slices(round.table.clone());
            target.round = Some(RoundNote {
                at: at.to_string(),
                account: round.account.clone(),
            });
        } else if let Some(table) = self
            .pipeline(in_force)
            .and_then(|earlier| self.entry.pipeline.router.table_after(&earlier.router))
        {
            target.entry = self.entry.with_slices(table);
        }
        target
    }

    /// What the next round would do, if the load calls for one.
    pub fn next_round(&self) -> Option<&str> {
        self.balancing
            .round
            .as_ref()
            .map(|round| round.account.as_str())
    }
}
