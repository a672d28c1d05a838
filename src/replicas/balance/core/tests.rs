use super::*;
use crate::config::Hash;

const KEYS: usize = 10_000;

/// A topic whose rounds take effect at once.
struct Topic {
    table: SliceTable,
    partitions: u32,
    history: SliceHistory,
    resting: BTreeSet<usize>,
    period: i64,
    rounds: usize,
    rng: fastrand::Rng,
}

impl Topic {
    fn new(partitions: u32) -> Self {
        Self {
            table: SliceTable::first(partitions),
            partitions,
            history: SliceHistory::default(),
            resting: BTreeSet::new(),
            period: 0,
            rounds: 0,
            rng: fastrand::Rng::with_seed(1),
        }
    }

    /// Each slice's share under Zipf's law, over keys whose names begin with `prefix`.
    fn zipf(&self, prefix: &str, exponent: f64) -> Vec<f64> {
        let mut shares = vec![0.0; self.table.homes.len()];
        let total: f64 = (1..=KEYS).map(|rank| (rank as f64).powf(-exponent)).sum();
        for rank in 1..=KEYS {
            shares[self
                .table
                .slice_of(Hash::Murmur2, format!("{prefix}{rank}").as_bytes())] +=
                (rank as f64).powf(-exponent) / total;
        }
        shares
    }

    fn run(&mut self, shares: &[f64], events_a_period: usize, periods: i64) {
        let cumulative = Vec::from_iter(shares.iter().scan(0.0, |sum, share| {
            *sum += share;
            Some(*sum)
        }));
        for _ in 0..periods {
            let mut counts = vec![0; shares.len()];
            for _ in 0..events_a_period {
                let draw = self.rng.f64() * cumulative[shares.len() - 1];
                counts[cumulative.partition_point(|&below| below < draw)] += 1;
            }
            self.period += 1;
            let loads = (0..)
                .zip(counts)
                .map(|(slice, events)| (slice, events, 200 * events))
                .collect();
            self.history.add(
                self.period,
                &SliceLoads {
                    shape: (self.table.base, shares.len()),
                    loads,
                },
            );
            let balancer = Balancer {
                table: &self.table,
                partitions: self.partitions,
                tolerance: 1.1,
                resting: &self.resting,
            };
            if let Some(round) = balancer.plan(&self.history, self.period) {
                let moved = Vec::from_iter(
                    (0..shares.len())
                        .filter(|&slice| round.table.homes[slice] != self.table.homes[slice]),
                );
                assert!(100 * moved.len() <= 9 * shares.len());
                self.resting.extend(moved);
                self.table = round.table;
                self.rounds += 1;
            }
        }
    }

    fn loads(&self, shares: &[f64]) -> Vec<f64> {
        let mut loads = vec![0.0; self.partitions as usize];
        for (&home, share) in self.table.homes.iter().zip(shares) {
            loads[home as usize] += share;
        }
        loads
    }

    fn over_floor(&self, shares: &[f64]) -> f64 {
        let floor = shares
            .iter()
            .copied()
            .fold(1.0 / f64::from(self.partitions), f64::max);
        self.loads(shares).into_iter().fold(0.0, f64::max) / floor
    }
}

#[test]
fn zipf_loads_come_near_the_floor_with_few_moves_and_the_hottest_key_stays() {
    for partitions in [12, 48] {
        for exponent in [0.8, 1.0, 1.2] {
            let mut topic = Topic::new(partitions);
            let shares = topic.zipf("key-", exponent);
            topic.run(&shares, 25_000, 8);
            let hottest = topic.table.slice_of(Hash::Murmur2, b"key-1");
            let case = format!(
                "{partitions} {exponent}: {} with {} moved",
                topic.over_floor(&shares),
                topic.resting.len()
            );
            assert!(
                topic.over_floor(&shares) < 1.15 && 100 * topic.resting.len() < 15 * shares.len(),
                "{case}"
            );
            assert!(
                exponent < 1.0 || !topic.resting.contains(&hottest),
                "{case}"
            );
            let other = topic.zipf("other-", exponent);
            topic.run(&other, 25_000, 10);
            assert!(
                topic.over_floor(&other) < 1.15,
                "{case}, then {}",
                topic.over_floor(&other)
            );
        }
    }
}

#[test]
fn neither_chance_nor_a_burst_moves_anything() {
    for (partitions, events) in [(12, 200), (12, 5000), (48, 2000)] {
        let mut topic = Topic::new(partitions);
        let even = vec![1.0; topic.table.homes.len()];
        topic.run(&even, events, 120);
        let mut burst = even.clone();
        burst[7] = even.len() as f64;
        topic.run(&burst, 2 * events, 2);
        topic.run(&even, events, 14);
        assert_eq!(topic.rounds, 0, "{partitions} {events}");
    }
}

#[test]
fn a_new_partition_gets_its_share_and_no_more_slices_move() {
    let mut topic = Topic::new(12);
    topic.partitions = 13;
    let even = vec![1.0 / 768.0; 768];
    topic.run(&even, 20_000, 12);
    assert!(
        topic.loads(&even)[12] > 0.7 / 13.0 && topic.resting.len() <= 768 / 13,
        "{}",
        topic.resting.len()
    );
}

#[test]
fn a_partition_that_is_busy_by_bytes_is_relieved() {
    let table = SliceTable::first(4);
    let mut history = SliceHistory::default();
    for period in 1..=4 {
        let loads = (0..256)
            .map(|slice| (slice, 100, if slice % 4 == 0 { 30_000 } else { 20_000 }))
            .collect();
        history.add(
            period,
            &SliceLoads {
                shape: (4, 256),
                loads,
            },
        );
    }
    let round = Balancer {
        table: &table,
        partitions: 4,
        tolerance: 1.1,
        resting: &BTreeSet::new(),
    }
    .plan(&history, 4)
    .unwrap();
    assert!(
        round.account.contains("partition 0 has had 1.33 times")
            && round.account.contains("from partitions [0]"),
        "{}",
        round.account
    );
}
