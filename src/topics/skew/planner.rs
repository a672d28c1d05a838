//! Evens the load of partitions with few moves. What moves is a key or a slice of keys, here called an item.
//!
//! A balanced topic, `keyway plan --suggest`, `keyway top` and the status page all get their advice from here.

use super::{Load, report::share};

/// Of the partitions that are within this share of the mean of the idlest, the first is chosen. Chance would
/// otherwise give other advice at each look.
const AS_IDLE: f64 = 0.1;
/// A partition that is being filled has enough at this share of the median.
const FILLED: f64 = 0.9;

/// Shares of a topic's events and bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Weight {
    pub events: f64,
    pub bytes: f64,
}

impl Weight {
    pub fn of(load: Load, total: Load) -> Self {
        Self {
            events: share(load.events, total.events),
            bytes: share(load.bytes, total.bytes),
        }
    }

    /// A consumer can be held up by either.
    pub fn cost(self) -> f64 {
        self.events.max(self.bytes)
    }

    fn plus(self, other: Self, times: f64) -> Self {
        Self {
            events: self.events + times * other.events,
            bytes: self.bytes + times * other.bytes,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Item {
    /// An index into the planner's loads.
    pub partition: usize,
    pub weight: Weight,
    pub may_move: bool,
}

#[derive(Clone, Debug)]
pub struct Planner {
    /// With all that the partitions get, also from what is no item.
    pub loads: Vec<Weight>,
    pub items: Vec<Item>,
    /// The partitions that one key has to itself. They neither give nor take.
    pub isolated: Vec<usize>,
}

pub struct Goal {
    /// The busiest partition may keep this many times the floor.
    pub ratio: f64,
    /// A move that takes less than this share of the mean off its partition is not worth its risk.
    pub least_gain: f64,
    pub most_moves: usize,
    /// Partitions that take items until they have about as much as the others, even if none is too busy.
    pub to_fill: Vec<usize>,
}

impl Planner {
    pub fn shared(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.loads.len()).filter(|partition| !self.isolated.contains(partition))
    }

    pub fn cost(&self, partition: usize) -> f64 {
        self.loads[partition].cost()
    }

    pub fn busiest(&self) -> Option<usize> {
        self.shared()
            .max_by(|&one, &other| self.cost(one).total_cmp(&self.cost(other)))
    }

    pub fn peak(&self) -> f64 {
        self.busiest().map_or(0.0, |partition| self.cost(partition))
    }

    pub fn mean(&self) -> f64 {
        let sum = self.shared().fold(Weight::default(), |sum, partition| {
            sum.plus(self.loads[partition], 1.0)
        });
        sum.cost() / self.shared().count().max(1) as f64
    }

    pub fn median(&self) -> f64 {
        let mut costs = Vec::from_iter(self.shared().map(|partition| self.cost(partition)));
        costs.sort_by(f64::total_cmp);
        costs.get(costs.len() / 2).copied().unwrap_or(0.0)
    }

    /// No placement can give the busiest partition less than the heaviest item, or than the mean.
    pub fn floor(&self) -> f64 {
        let shared = self
            .items
            .iter()
            .filter(|item| !self.isolated.contains(&item.partition));
        shared
            .map(|item| item.weight.cost())
            .fold(self.mean(), f64::max)
    }

    pub fn heaviest_on(&self, partition: usize) -> Option<usize> {
        let there = (0..self.items.len()).filter(|&index| self.items[index].partition == partition);
        there.max_by(|&one, &other| {
            self.items[one]
                .weight
                .cost()
                .total_cmp(&self.items[other].weight.cost())
        })
    }

    /// An item moves at most once.
    pub fn move_item(&mut self, index: usize, to: usize) {
        let item = &mut self.items[index];
        self.loads[item.partition] = self.loads[item.partition].plus(item.weight, -1.0);
        self.loads[to] = self.loads[to].plus(item.weight, 1.0);
        (item.partition, item.may_move) = (to, false);
    }

    /// Each step makes the move that helps the busiest partition most. Says how many it has made.
    pub fn even_out(&mut self, goal: &Goal) -> usize {
        let (mean, aim, filled) = (
            self.mean(),
            goal.ratio * self.floor(),
            FILLED * self.median().max(self.mean() / 2.0),
        );
        let mut movable = vec![Vec::new(); self.loads.len()];
        let mut by_weight = Vec::from_iter(0..self.items.len());
        by_weight.sort_by(|&one, &other| {
            self.items[other]
                .weight
                .cost()
                .total_cmp(&self.items[one].weight.cost())
        });
        let mut has_heaviest = vec![false; self.loads.len()];
        for index in by_weight {
            let item = &self.items[index];
            // It would swamp whichever partition it joined, so it stays, and its neighbours move.
            let is_too_hot = !std::mem::replace(&mut has_heaviest[item.partition], true)
                && item.weight.cost() > mean / 2.0;
            movable[item.partition].extend((item.may_move && !is_too_hot).then_some(index));
        }
        for moves in 0..goal.most_moves {
            let mut partitions = Vec::from_iter(self.shared());
            partitions.sort_by(|&one, &other| self.cost(other).total_cmp(&self.cost(one)));
            let Some(&idlest) = partitions.last() else {
                return moves;
            };
            let as_idle = self
                .shared()
                .find(|&partition| self.cost(partition) <= self.cost(idlest) + AS_IDLE * mean);
            let to_fill = goal
                .to_fill
                .iter()
                .copied()
                .filter(|&partition| self.cost(partition) < filled);
            let to_fill =
                to_fill.min_by(|&one, &other| self.cost(one).total_cmp(&self.cost(other)));
            let best = |from: usize, to: usize| {
                let peak_after = |&index: &usize| {
                    let weight = self.items[index].weight;
                    self.loads[from]
                        .plus(weight, -1.0)
                        .cost()
                        .max(self.loads[to].plus(weight, 1.0).cost())
                };
                let best = movable[from]
                    .iter()
                    .copied()
                    .min_by(|one, other| peak_after(one).total_cmp(&peak_after(other)))?;
                (self.cost(from) - peak_after(&best) >= goal.least_gain * mean)
                    .then_some((best, from, to))
            };
            let stays_low = |&(index, _, to): &(usize, usize, usize)| {
                self.loads[to].plus(self.items[index].weight, 1.0).cost() <= aim
            };
            let step = partitions.iter().find_map(|&from| match to_fill {
                Some(to) => best(from, to),
                None if self.cost(from) > aim => best(from, as_idle?)
                    .filter(stays_low)
                    .or_else(|| best(from, idlest)),
                None => None,
            });
            let Some((index, from, to)) = step else {
                return moves;
            };
            movable[from].retain(|&other| other != index);
            self.move_item(index, to);
        }
        goal.most_moves
    }
}
