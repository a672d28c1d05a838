//! The faults of replicas and of the network, mostly in the middle of a move.

use std::time::Duration;

use tokio::time::sleep;

use super::Operator;
use crate::{
    simulation::{
        cluster::BROKERS,
        replica::{Link, Machine},
        scenario::REPLICAS,
        world::{millis, one_in},
    },
    system,
};

impl Operator {
    pub(super) async fn trouble_a_replica(&mut self) {
        let number = self.any_machine().number;
        if one_in(4) {
            return self.move_past_a_stalled_write(number).await;
        }
        if self.world.scenario.has_owners() && one_in(4) {
            return self.restart_beside_slow_partition(number).await;
        }
        self.edit().await;
        let machine = &self.world.machines[number];
        let lasts = millis(500..9000);
        match fastrand::u32(..8) {
            0 => self.restart(machine, false, millis(0..3000)).await,
            1 => self.restart(machine, true, millis(0..3000)).await,
            2 => self.freeze(machine, Link::Up, lasts).await,
            3 | 4 => {
                self.set_link(machine, Link::WritesStalled, millis(100..600))
                    .await;
                self.freeze(machine, Link::WritesStalled, lasts).await;
            }
            5 => self.set_link(machine, Link::Down, lasts).await,
            6 => self.set_link(machine, Link::Stalled, lasts).await,
            _ => self.set_link(machine, Link::FleetDown, lasts).await,
        }
        machine.link.set(Link::Up);
    }

    /// A replica has a batch on its way, which arrives as soon as there is a cut. If the replica freezes meanwhile, the
    /// others go on without it.
    async fn move_past_a_stalled_write(&mut self, number: usize) {
        let world = self.world.clone();
        let machine = &world.machines[number];
        // Otherwise the others' forwards to it would keep the move waiting until its partitions have a new owner.
        let only_replica = fastrand::bool().then_some(number);
        world.faults.only_replica.set(only_replica);
        self.set_link(machine, Link::WritesStalled, millis(300..900))
            .await;
        let frozen = machine.process.borrow().clone().filter(|_| !one_in(3));
        if let Some(process) = &frozen {
            world.scheduler.freeze(process).await;
            machine
                .thawed_at
                .set(system::now() + Duration::from_secs(20));
        }
        self.file.has_moves = true;
        self.set_routing(self.other_routing()).await;
        world.wait_for_cut(Duration::from_secs(9)).await;
        machine.link.set(Link::Up);
        world.faults.only_replica.set(None);
        sleep(millis(0..500)).await;
        if let Some(process) = &frozen {
            machine.thawed_at.set(system::now());
            world.scheduler.thaw(process);
        }
    }

    /// The new process is given partitions long before it has read the ids of the keys that have moved there.
    async fn restart_beside_slow_partition(&mut self, number: usize) {
        self.edit().await;
        let world = &self.world;
        world.wait_until_settled().await;
        let left = world
            .history
            .borrow()
            .decision()
            .and_then(|decision| fastrand::choice(decision.left_at.keys().copied()));
        self.say(format_args!("partition {left:?} is slow to read"));
        world.faults.slow_partition.set(left);
        self.restart(&world.machines[number], true, millis(0..500))
            .await;
        sleep(Duration::from_secs(8)).await;
        world.faults.slow_partition.set(None);
    }

    pub(super) async fn restart(&self, machine: &Machine, is_orderly: bool, away: Duration) {
        self.say(format_args!(
            "replica {} ends, orderly: {is_orderly}",
            machine.number
        ));
        if is_orderly {
            machine.stop(&self.world).await;
        }
        machine.kill(&self.world);
        sleep(away).await;
        machine.start(&self.world);
    }

    pub(super) async fn set_link(&self, machine: &Machine, link: Link, lasts: Duration) {
        self.say(format_args!(
            "replica {}'s link is {link:?} for {lasts:?}",
            machine.number
        ));
        machine.link.set(link);
        sleep(lasts).await;
    }

    pub(super) async fn freeze(&self, machine: &Machine, link: Link, lasts: Duration) {
        let process = machine.process.borrow().clone().unwrap();
        self.world.scheduler.freeze(&process).await;
        self.say(format_args!("replica {} is frozen", machine.number));
        machine.thawed_at.set(system::now() + lasts);
        self.set_link(machine, link, lasts).await;
        machine.link.set(Link::Up);
        self.world.scheduler.thaw(&process);
    }

    pub(super) async fn trouble_the_network(&mut self) {
        let world = self.world.clone();
        let slow = &world.machines[fastrand::usize(..REPLICAS)];
        world.faults.delays_forwards.set(true);
        world.faults.loses_answers.set(fastrand::bool());
        world.faults.loses_writes.set(one_in(3));
        world.faults.slows_queues.set(fastrand::bool());
        if fastrand::bool() {
            slow.link.set(Link::ReadsFleetLate);
        }
        sleep(millis(0..2000)).await;
        self.edit().await;
        if one_in(3) {
            self.say(format_args!("a broker is down"));
            world
                .cluster
                .borrow_mut()
                .set_down_broker(Some(fastrand::usize(..BROKERS)));
        }
        sleep(millis(1000..4000)).await;
        world.cluster.borrow_mut().set_down_broker(None);
        world.faults.delays_forwards.set(false);
        world.faults.loses_answers.set(false);
        world.faults.loses_writes.set(false);
        world.faults.slows_queues.set(false);
        slow.link.set(Link::Up);
    }
}
