//! Edits the files and the topics, and chooses the faults.

mod faults;

use std::{rc::Rc, time::Duration};

use tokio::time::sleep;

use super::{
    replica::{Link, Machine},
    scenario::{
        FIRST_PARTITIONS, FLEET_TOPIC, File, KEYS, Kind, REPLICAS, Routing, TOPIC, Trouble,
        key_name,
    },
    world::{World, millis, one_in},
};
use crate::{config::Hash, routing::hash, system};

const TROUBLE_LASTS: Duration = Duration::from_secs(45);
const MAX_PARTITIONS: u32 = 6;
const FIRST_ROUTING: Routing = Routing::Hash(FIRST_PARTITIONS);

pub struct Operator {
    world: Rc<World>,
    /// What every replica is meant to have.
    file: File,
}

fn first_home(key: usize) -> u32 {
    hash::place(Hash::Murmur2, key_name(key).as_bytes(), FIRST_PARTITIONS)
}

impl Operator {
    pub async fn start(world: Rc<World>) -> Self {
        let trouble = world.scenario.trouble;
        let mut operator = Self {
            file: File {
                routing: FIRST_ROUTING,
                has_moves: trouble != Trouble::NoMoves,
                is_paused: false,
            },
            world,
        };
        operator.create_topic(FIRST_PARTITIONS);
        if trouble == Trouble::Recreation {
            operator.file.routing = Routing::Hash(40);
            // With `moves`, a move would mend a routing that should never have come into force.
            operator.file.has_moves = fastrand::bool();
        }
        for machine in &operator.world.machines {
            machine.file.set(operator.file);
            machine.start(&operator.world);
        }
        sleep(Duration::from_secs(2)).await;
        operator.set_routing(FIRST_ROUTING).await;
        operator
    }

    fn create_topic(&self, partitions: u32) {
        self.world
            .cluster
            .borrow_mut()
            .create(TOPIC, partitions, Vec::new());
        self.world.history.borrow_mut().on_topic_created();
    }

    fn say(&self, what: std::fmt::Arguments) {
        self.world.trace(|| format!("=== {what}"));
    }

    fn any_machine(&self) -> &Machine {
        &self.world.machines[fastrand::usize(..REPLICAS)]
    }

    pub async fn make_trouble(&mut self) {
        let trouble = self.world.scenario.trouble;
        sleep(Duration::from_secs(2)).await;
        if trouble == Trouble::StuckPartition {
            return self.move_beside_stuck_partition().await;
        }
        if trouble == Trouble::Balancing {
            return self.balance().await;
        }
        let end = system::now() + TROUBLE_LASTS;
        while system::now() < end {
            let kinds = [
                Trouble::Replicas,
                Trouble::Network,
                Trouble::Recreation,
                Trouble::NoMoves,
            ];
            match if trouble == Trouble::All {
                kinds[fastrand::usize(..kinds.len())]
            } else {
                trouble
            } {
                Trouble::Replicas => self.trouble_a_replica().await,
                Trouble::Network => self.trouble_the_network().await,
                Trouble::Recreation => self.recreate_a_topic().await,
                Trouble::NoMoves => self.change_without_moves().await,
                _ => self.edit().await,
            }
            sleep(millis(100..3000)).await;
        }
    }

    pub async fn end_faults(&mut self) {
        self.say(format_args!("the faults end"));
        self.file.has_moves = true;
        self.file.is_paused = false;
        self.roll_out().await;
    }

    async fn roll_out(&self) {
        self.say(format_args!("every replica gets {:?}", self.file));
        for machine in &self.world.machines {
            machine.file.set(self.file);
            machine.reload(&self.world);
            if one_in(8) {
                sleep(millis(100..1500)).await;
            }
        }
    }

    async fn set_routing(&mut self, routing: Routing) {
        self.world
            .cluster
            .borrow_mut()
            .grow(TOPIC, routing.needed_partitions());
        self.file.routing = routing;
        self.roll_out().await;
    }

    fn other_routing(&self) -> Routing {
        loop {
            let routing = match fastrand::bool() {
                true => Routing::Hash(fastrand::u32(2..=MAX_PARTITIONS)),
                false => Routing::Isolated {
                    key: fastrand::usize(..KEYS),
                    partition: fastrand::u32(..MAX_PARTITIONS),
                },
            };
            if routing != self.file.routing {
                return routing;
            }
        }
    }

    /// Begins a move, and returns at one of its steps. It may take the edit back.
    async fn edit(&mut self) {
        let earlier = self.file.routing;
        self.file.has_moves = true;
        self.set_routing(self.other_routing()).await;
        let (steps, takes_back) = if self.world.scenario.has_overflow {
            (20, one_in(3))
        } else {
            (7, false)
        };
        if takes_back && one_in(2) {
            self.world.wait_for_copying().await;
        } else {
            self.world.wait_for_decisions(fastrand::u64(..steps)).await;
        }
        if takes_back || one_in(5) {
            self.set_routing(earlier).await;
        }
    }

    /// The callers' rates differ, and a new partition is empty, so there is cause for a round.
    async fn balance(&mut self) {
        self.set_routing(Routing::Balanced(FIRST_PARTITIONS + 1))
            .await;
        let world = self.world.clone();
        let has_round =
            || {
                world.history.borrow().decision().is_some_and(|decision| {
                    decision.routings().any(|routing| routing.round.is_some())
                })
            };
        world
            .wait_until_none(Duration::from_secs(150), || {
                (!has_round()).then(|| "no round begins".into())
            })
            .await;
        world.wait_for_decisions(fastrand::u64(..6)).await;
        self.restart(self.any_machine(), fastrand::bool(), millis(0..3000))
            .await;
        sleep(Duration::from_secs(10)).await;
    }

    /// One key's move must be called off since its partition is stuck, and another's must settle all the same.
    async fn move_beside_stuck_partition(&mut self) {
        let stuck_key = fastrand::usize(..2);
        let stuck = first_home(stuck_key);
        self.world.cluster.borrow_mut().stuck_partition = Some(stuck);
        sleep(Duration::from_secs(8)).await;
        self.set_routing(Routing::Isolated {
            key: stuck_key,
            partition: (stuck + 1) % FIRST_PARTITIONS,
        })
        .await;
        sleep(millis(12_000..18_000)).await;
        self.set_routing(FIRST_ROUTING).await;
        sleep(Duration::from_secs(1)).await;
        self.world.wait_until_settled().await;
        let key = (0..KEYS).find(|&key| first_home(key) != stuck).unwrap();
        self.set_routing(Routing::Isolated {
            key,
            partition: FIRST_PARTITIONS,
        })
        .await;
        sleep(Duration::from_secs(1)).await;
    }

    /// With no replica left to restore the fleet topic, all start with a file that would move keys.
    async fn lose_the_fleet_topic(&mut self) {
        self.world.wait_until_settled().await;
        sleep(Duration::from_secs(2)).await;
        self.say(format_args!(
            "all replicas end, and the fleet topic is deleted"
        ));
        self.world.cluster.borrow_mut().delete(FLEET_TOPIC);
        let wrong = File {
            routing: Routing::Hash(1),
            ..self.file
        };
        for machine in &self.world.machines {
            machine.kill(&self.world);
            machine.file.set(wrong);
            machine.start(&self.world);
        }
        sleep(Duration::from_secs(12)).await;
        self.world.history.borrow_mut().forget_fleet_topic();
        self.roll_out().await;
        sleep(Duration::from_secs(2)).await;
        self.world.wait_until_settled().await;
    }

    async fn recreate_a_topic(&mut self) {
        // The offsets that keys left at are lost with it, and so are the ids of moved keys.
        if self.world.scenario.kind == Kind::Plain
            && self.world.scenario.trouble == Trouble::Recreation
            && one_in(5)
        {
            self.roll_out().await;
            sleep(Duration::from_secs(2)).await;
            return self.lose_the_fleet_topic().await;
        }
        self.edit().await;
        sleep(millis(0..5000)).await;
        // A counted key could not go on in a topic that lacks its beginning.
        if self.world.scenario.kind == Kind::Counted || one_in(3) {
            self.say(format_args!("the fleet topic is deleted"));
            self.world.cluster.borrow_mut().delete(FLEET_TOPIC);
            if one_in(2) {
                self.start_with_another_file().await;
            }
            return sleep(Duration::from_secs(4)).await;
        }
        let partitions = if one_in(3) { 3 } else { MAX_PARTITIONS };
        self.say(format_args!(
            "the topic is made again with {partitions} partitions"
        ));
        self.world.cluster.borrow_mut().delete(TOPIC);
        sleep(millis(0..1500)).await;
        self.create_topic(partitions);
        sleep(millis(1000..6000)).await;
        if self.file.routing.needed_partitions() > partitions || one_in(2) {
            self.set_routing(Routing::Hash(partitions)).await;
            sleep(Duration::from_secs(1)).await;
            self.world.wait_until_settled().await;
        }
    }

    async fn start_with_another_file(&self) {
        let machine = self.any_machine();
        machine.file.set(File {
            routing: Routing::Hash(fastrand::u32(1..4)),
            ..self.file
        });
        self.restart(machine, fastrand::bool(), millis(0..500))
            .await;
    }

    async fn change_without_moves(&mut self) {
        self.file.has_moves = false;
        self.roll_out().await;
        sleep(Duration::from_secs(2)).await;
        match fastrand::u32(..4) {
            0 => self.start_with_another_file().await,
            1 => self.change_during_pause().await,
            _ => self.add_moves_while_one_is_away().await,
        }
    }

    /// The new routing comes while the topic is paused, or with the edit that resumes it.
    async fn change_during_pause(&mut self) {
        self.world.cluster.borrow_mut().stuck_partition = fastrand::bool().then(|| first_home(0));
        sleep(Duration::from_secs(1)).await;
        self.file.is_paused = true;
        self.roll_out().await;
        sleep(millis(1000..2000)).await;
        self.file.is_paused = fastrand::bool();
        self.set_routing(self.other_routing()).await;
        sleep(millis(0..4000)).await;
        self.file.is_paused = false;
        self.roll_out().await;
        sleep(Duration::from_secs(2)).await;
        self.world.cluster.borrow_mut().stuck_partition = None;
    }

    async fn add_moves_while_one_is_away(&mut self) {
        let world = self.world.clone();
        let away = &world.machines[fastrand::usize(..REPLICAS)];
        // Now and then it is away for longer than even the long lease.
        let lasts = if one_in(6) {
            millis(70_000..80_000)
        } else {
            millis(6000..12_000)
        };
        self.file.has_moves = true;
        self.file.routing = self.other_routing();
        world
            .cluster
            .borrow_mut()
            .grow(TOPIC, self.file.routing.needed_partitions());
        for machine in world
            .machines
            .iter()
            .filter(|machine| machine.number != away.number)
        {
            machine.file.set(self.file);
            machine.reload(&world);
        }
        if fastrand::bool() {
            self.freeze(away, Link::Up, lasts).await;
        } else {
            self.set_link(away, Link::FleetDown, lasts).await;
            away.link.set(Link::Up);
        }
        self.roll_out().await;
        sleep(Duration::from_secs(3)).await;
    }
}
