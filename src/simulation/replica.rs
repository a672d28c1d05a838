//! One replica's machine: its process, its file, and its place in the network.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::{Rc, Weak},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::{io::DuplexStream, sync::oneshot, time::sleep};

use super::{
    broker,
    scenario::{File, Routing, TOPIC},
    scheduler::Process,
    world::{World, millis, one_in},
};
use crate::{
    config::ConfigErrors,
    replicas::{
        fleet::MoveState,
        peers::{PROOF_HEADER, PeerRequest},
    },
    server::{
        gateway::{Gateway, LoadedConfig, ReloadError},
        http::problem,
    },
    system::{self, simulated::Host},
    write,
};

/// What the network does with a machine's requests to Kafka.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Up,
    /// They arrive once this has ended.
    Stalled,
    /// Only its writes to the topic are held up in that way.
    WritesStalled,
    /// Its answers from the fleet topic come late.
    ReadsFleetLate,
    /// It reaches all but the fleet topic.
    FleetDown,
    Down,
}

pub struct Machine {
    pub number: usize,
    pub file: Cell<File>,
    pub link: Cell<Link>,
    pub process: RefCell<Option<Rc<Process>>>,
    /// Set from when its ports are open.
    gateway: RefCell<Option<Arc<Gateway>>>,
    pub takes_requests: Cell<bool>,
    /// When it last stopped being frozen. Until then it owes no answer.
    pub thawed_at: Cell<Instant>,
}

impl Machine {
    pub fn new(number: usize) -> Self {
        Self {
            number,
            file: Cell::new(File {
                routing: Routing::Hash(1),
                has_moves: true,
                is_paused: false,
            }),
            link: Cell::new(Link::Up),
            process: RefCell::default(),
            gateway: RefCell::default(),
            takes_requests: Cell::new(false),
            thawed_at: Cell::new(system::now()),
        }
    }

    fn load(&self, world: &World) -> LoadedConfig {
        let text = world.scenario.text(self.number, self.file.get());
        let loaded = LoadedConfig::build(text.as_bytes(), ConfigErrors::default(), &|_| {});
        let loaded = loaded.unwrap_or_else(|errors| panic!("{errors}"));
        world
            .history
            .borrow_mut()
            .learn_routing(&loaded.entries[TOPIC].pipeline);
        loaded
    }

    pub fn start(&self, world: &Rc<World>) {
        let process = Rc::new(Process::default());
        let host = SimulatedHost {
            world: Rc::downgrade(world),
            process: Rc::downgrade(&process),
            number: self.number,
            skew_ms: fastrand::i64(-300..300),
        };
        process.host.replace(Some(Rc::new(host)));
        self.process.replace(Some(process.clone()));
        let number = self.number;
        let world = world.clone();
        world.clone().scheduler.spawn(Some(process), async move {
            let machine = &world.machines[number];
            let file = machine.file.get();
            let gateway = Gateway::start(machine.load(&world), None).await.unwrap();
            machine.gateway.replace(Some(gateway));
            machine.takes_requests.set(true);
            if machine.file.get() != file {
                machine.reload(&world);
            }
        });
    }

    pub fn kill(&self, world: &World) {
        self.takes_requests.set(false);
        self.gateway.take();
        if let Some(process) = self.process.take() {
            world.scheduler.kill(&process);
        }
    }

    /// In the order of a SIGTERM.
    pub async fn stop(&self, world: &Rc<World>) {
        self.takes_requests.set(false);
        let stopped = self.call(world, |gateway| async move {
            sleep(Duration::from_millis(500)).await;
            gateway.registry.hand_over().await;
            gateway.leave_fleet().await;
        });
        tokio::time::timeout(Duration::from_secs(5), stopped)
            .await
            .ok();
        self.kill(world);
    }

    pub fn reload(&self, world: &Rc<World>) {
        let number = self.number;
        let shared = world.clone();
        drop(self.call(world, move |gateway| async move {
            // A replica notices a new file only at its next look.
            sleep(millis(1..500)).await;
            while let Err(error) = gateway.reload(shared.machines[number].load(&shared)).await {
                shared.trace(|| format!("replica {number} does not reload"));
                if matches!(*error, ReloadError::Invalid(_)) {
                    return;
                }
                sleep(Duration::from_millis(500)).await;
            }
        }));
    }

    /// Runs `work` in the replica's process. The answer is an error if that ends first.
    pub fn call<R: 'static, F: Future<Output = R> + 'static>(
        &self,
        world: &World,
        work: impl FnOnce(Arc<Gateway>) -> F + 'static,
    ) -> oneshot::Receiver<R> {
        let (answer, answered) = oneshot::channel();
        if let Some(gateway) = self.gateway.borrow().clone() {
            world
                .scheduler
                .spawn(self.process.borrow().clone(), async move {
                    answer.send(work(gateway).await).ok();
                });
        }
        answered
    }

    /// Why it does not yet serve the topic by its own file.
    pub fn unsettled(&self) -> Option<String> {
        let number = self.number;
        let Some(gateway) = self.gateway.borrow().clone() else {
            return Some(format!("replica {number} does not run"));
        };
        let status = gateway.fleet.as_ref()?.move_status(TOPIC)?;
        if status.state != MoveState::Settled {
            return Some(format!(
                "the move never settles on replica {number}: {:?}",
                status.reason
            ));
        }
        let snapshot = gateway.snapshot();
        let error = snapshot.unavailable(&snapshot.topics[TOPIC])?;
        Some(format!(
            "replica {number} never serves the topic: {}",
            error.detail
        ))
    }
}

struct SimulatedHost {
    world: Weak<World>,
    process: Weak<Process>,
    number: usize,
    skew_ms: i64,
}

impl SimulatedHost {
    fn world(&self) -> Rc<World> {
        self.world.upgrade().unwrap()
    }
}

impl Host for SimulatedHost {
    fn epoch_ms(&self) -> i64 {
        self.world().epoch_ms() + self.skew_ms
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.world().scheduler.spawn(self.process.upgrade(), task);
    }

    fn connect_to_broker(&self, port: u16) -> io::Result<DuplexStream> {
        let world = self.world();
        let broker = usize::from(port);
        if world.machines[self.number].link.get() == Link::Down
            || !world.cluster.borrow().is_up(broker)
        {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (near, far) = tokio::io::duplex(1 << 20);
        world.spawn(broker::serve(world.clone(), self.number, broker, far));
        Ok(near)
    }

    fn send_to_peer(
        &self,
        request: http::Request<Bytes>,
    ) -> BoxFuture<'static, io::Result<http::Response<Bytes>>> {
        let world = self.world();
        let (answer, answered) = oneshot::channel();
        world.clone().spawn(async move {
            answer.send(carry_forward(world, request).await).ok();
        });
        Box::pin(async {
            answered
                .await
                .unwrap_or(Err(io::ErrorKind::BrokenPipe.into()))
        })
    }
}

async fn carry_forward(
    world: Rc<World>,
    request: http::Request<Bytes>,
) -> io::Result<http::Response<Bytes>> {
    let owner = &world.machines[usize::from(request.uri().port_u16().unwrap()) - 1];
    if owner.gateway.borrow().is_none() {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    sleep(millis(1..4)).await;
    let is_moving = world
        .history
        .borrow()
        .decision()
        .is_some_and(|decision| decision.moving.is_some());
    if world.faults.delays_forwards.get() && (is_moving || one_in(6)) {
        // A proxy in between gives up, and passes the request on all the same.
        world.spawn(deliver_late(world.clone(), owner.number, request));
        return Err(io::ErrorKind::TimedOut.into());
    }
    let response = owner
        .call(&world, |gateway| receive(gateway, request))
        .await;
    sleep(millis(1..4)).await;
    let is_lost = world.faults.loses_answers.get() && one_in(20);
    response
        .ok()
        .filter(|_| !is_lost)
        .ok_or(io::ErrorKind::ConnectionReset.into())
}

/// Mostly at one of a move's steps, and sometimes to an owner whose writes are slow.
async fn deliver_late(world: Rc<World>, owner: usize, request: http::Request<Bytes>) {
    match fastrand::u32(..3) {
        0 => sleep(millis(10..6000)).await,
        1 => world.wait_for_cut(Duration::from_secs(4)).await,
        _ => world.wait_for_decisions(fastrand::u64(1..3)).await,
    }
    let owner = &world.machines[owner];
    drop(owner.call(&world, |gateway| receive(gateway, request)));
    if owner.link.get() == Link::Up && one_in(4) {
        owner.link.set(Link::WritesStalled);
        sleep(millis(50..500)).await;
        if owner.link.get() == Link::WritesStalled {
            owner.link.set(Link::Up);
        }
    }
}

/// What the peers' port does with a request.
async fn receive(gateway: Arc<Gateway>, request: http::Request<Bytes>) -> http::Response<Bytes> {
    let (head, body) = request.into_parts();
    let peer =
        PeerRequest::authenticate(gateway.registry.owners.peers(), TOPIC, &head.headers).unwrap();
    match write::receive_forwarded(&gateway, TOPIC, &peer, body).await {
        Ok(reply) => http::Response::new(reply.into()),
        Err(error) => http::Response::builder()
            .status(problem::status(error.code))
            .header(PROOF_HEADER, peer.rejection_proof())
            .body(Bytes::new())
            .unwrap(),
    }
}
