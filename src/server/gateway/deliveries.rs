//! The webhook deliveries that this replica retries by itself: their order, their memory, and their end at shutdown.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    model::{RequestError, quote, reject},
    write::budget::{Account, Budget, Permit},
};

/// Tokio's mutex serves its waiters in the order in which they came.
pub type Turn = tokio::sync::Mutex<()>;

type CallerAndTopic = (Arc<str>, String);

#[derive(Default)]
pub struct Deliveries {
    accounts: Mutex<BTreeMap<Arc<str>, Arc<Account>>>,
    turns: Mutex<BTreeMap<CallerAndTopic, Weak<Turn>>>,
    /// Each delivery holds a receiver. `true` tells them all to give up.
    give_up: watch::Sender<bool>,
}

/// What a delivery holds until it is written or dropped.
pub struct Place {
    pub turn: Arc<Turn>,
    pub give_up: watch::Receiver<bool>,
    _holds_memory: Permit,
}

impl Deliveries {
    /// A caller's waiting deliveries may take an eighth of the budget, and all callers' a quarter. The first of each
    /// caller is exempt, or a large one could never pass.
    pub fn add(
        &self,
        budget: &Arc<Budget>,
        caller: &Arc<str>,
        topic: &str,
        bytes: usize,
    ) -> Result<Place, RequestError> {
        let mut accounts = self.accounts.lock();
        let held_by_all: usize = accounts.values().map(|account| account.held()).sum();
        let account = accounts
            .entry(caller.clone())
            .or_insert_with(|| Account::new(budget.clone()));
        let limit = budget.limit();
        if account.held() > 0
            && (account.held() + bytes > limit / 8 || held_by_all + bytes > limit / 4)
        {
            reject!(
                Overloaded,
                "the waiting deliveries of {} have used their share of limits.memory; this one is not kept",
                quote(&**caller)
            );
        }
        let permit = account.take(bytes)?;

        let mut turns = self.turns.lock();
        let key = (caller.clone(), topic.to_owned());
        let turn = turns.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = Arc::<Turn>::default();
            turns.insert(key, Arc::downgrade(&turn));
            turn
        });
        Ok(Place {
            turn,
            give_up: self.give_up.subscribe(),
            _holds_memory: permit,
        })
    }

    pub async fn drained(&self) {
        self.give_up.closed().await;
    }

    /// Returns once each has logged that it is dropped.
    pub async fn give_up(&self) {
        self.give_up.send_replace(true);
        self.drained().await;
    }
}
