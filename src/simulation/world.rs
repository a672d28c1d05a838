//! Everything of one run, and its course: start, trouble, calm, and the verdict.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{sync::Notify, time::sleep};

use super::{
    callers,
    cluster::Cluster,
    consumers,
    judge::{History, Totals},
    operator::Operator,
    replica::Machine,
    scenario::{KEYS, REPLICAS, Scenario},
    scheduler::Scheduler,
};
use crate::{
    model::Queue,
    replicas::moves::core::{Decision, Phase},
    system,
};

const START_MS: i64 = 1_800_000_000_000;
/// Long enough for a long lease to lapse, and for the pause after several holds that have run out.
const SETTLES_WITHIN: Duration = Duration::from_secs(180);

/// The faults that last until the operator ends them.
#[derive(Default)]
pub struct Faults {
    pub loses_answers: Cell<bool>,
    /// A connection may break before the broker has got a produce request.
    pub loses_writes: Cell<bool>,
    pub delays_forwards: Cell<bool>,
    /// Fetches from the overflow topic are answered late.
    pub slows_queues: Cell<bool>,
    /// So are those from this partition of the topic.
    pub slow_partition: Cell<Option<u32>>,
    /// The load balancer sends every request to this one.
    pub only_replica: Cell<Option<usize>>,
}

pub struct World {
    pub scenario: Scenario,
    pub scheduler: Scheduler,
    pub cluster: RefCell<Cluster>,
    /// Signals a record in any log.
    pub appended: Notify,
    pub machines: [Machine; REPLICAS],
    pub faults: Faults,
    pub history: RefCell<History>,
    pub callers_stop: Cell<bool>,
    pub busy_callers: Cell<usize>,
    started: Instant,
    verdict: RefCell<Option<Result<(), String>>>,
    is_traced: bool,
}

pub fn millis(range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}

pub fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

impl World {
    pub fn run(seed: u64) -> Result<Totals, String> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        fastrand::seed(seed);
        // Tokio would otherwise take the scheduler for one greedy task, and make all within it wait.
        runtime.block_on(tokio::task::unconstrained(async {
            let world = Self::new(Scenario::of(seed));
            world.spawn(world.clone().direct());
            let ran = world
                .scheduler
                .run(|| world.verdict.borrow().is_some())
                .await;
            let verdict = ran.and_then(|()| world.verdict.take().unwrap());
            let verdict = verdict.and_then(|()| world.history.borrow().judge(&world.scenario));
            let elapsed = world.elapsed();
            for machine in &world.machines {
                machine.kill(&world);
            }
            world.scheduler.drop_tasks_of_all();
            verdict
                .map_err(|anomaly| format!("{anomaly} (after {elapsed:?} of {:?})", world.scenario))
        }))
    }

    fn new(scenario: Scenario) -> Rc<Self> {
        Rc::new(Self {
            scenario,
            scheduler: Scheduler::default(),
            cluster: RefCell::default(),
            appended: Notify::new(),
            machines: std::array::from_fn(Machine::new),
            faults: Faults::default(),
            history: RefCell::default(),
            callers_stop: Cell::new(false),
            busy_callers: Cell::new(0),
            started: system::now(),
            verdict: RefCell::default(),
            is_traced: std::env::var_os("SIMULATION_TRACE").is_some(),
        })
    }

    pub fn elapsed(&self) -> Duration {
        system::elapsed(self.started)
    }

    pub fn epoch_ms(&self) -> i64 {
        START_MS + self.elapsed().as_millis() as i64
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.scheduler.spawn(None, task);
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.is_traced {
            println!("{:8.3} {}", self.elapsed().as_secs_f64(), line());
        }
    }

    /// Ends the run at once.
    pub fn fail(&self, anomaly: String) {
        self.verdict.borrow_mut().get_or_insert(Err(anomaly));
    }

    /// Looks now and then, and gives up with what `obstacle` last said.
    pub async fn wait_until_none(&self, within: Duration, obstacle: impl Fn() -> Option<String>) {
        let deadline = system::now() + within;
        while let Some(cause) = obstacle() {
            if system::now() > deadline {
                self.fail(cause);
                std::future::pending::<()>().await;
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// Returns after so many more decisions, or after some seconds without them.
    pub async fn wait_for_decisions(&self, count: u64) {
        let version = |decision: Option<&Decision>| decision.map_or(0, |decision| decision.version);
        let awaited = version(self.history.borrow().decision()) + count;
        self.wait_for(Duration::from_secs(4), |decision| {
            version(decision) >= awaited
        })
        .await;
    }

    pub async fn wait_for_cut(&self, patience: Duration) {
        self.wait_for(patience, |decision| {
            decision
                .and_then(|decision| decision.moving.as_ref()?.cuts())
                .is_some()
        })
        .await;
    }

    /// Copying a move's queue takes only a moment, which chance would seldom hit.
    pub async fn wait_for_copying(&self) {
        self.wait_for(Duration::from_secs(10), |decision| {
            let deferral = decision.and_then(|decision| decision.deferral(Queue::FOR_MOVES));
            deferral.is_some_and(|deferral| matches!(deferral.phase, Phase::Copying { .. }))
        })
        .await;
    }

    async fn wait_for(&self, patience: Duration, holds: impl Fn(Option<&Decision>) -> bool) {
        let decided = async {
            while !holds(self.history.borrow().decision()) {
                self.appended.notified().await;
            }
        };
        tokio::time::timeout(patience, decided).await.ok();
    }

    pub async fn wait_until_settled(&self) {
        let unsettled = || self.machines.iter().find_map(Machine::unsettled);
        self.wait_until_none(SETTLES_WITHIN, unsettled).await;
    }

    async fn direct(self: Rc<Self>) {
        let mut operator = Operator::start(self.clone()).await;
        consumers::start(&self);
        self.wait_until_settled().await;
        for first_key in (0..KEYS).step_by(2) {
            self.spawn(callers::run(self.clone(), [first_key, first_key + 1]));
        }
        operator.make_trouble().await;
        operator.end_faults().await;
        // Callers go on meanwhile, since steady traffic must not keep a move from settling.
        self.wait_until_settled().await;
        sleep(Duration::from_secs(2)).await;
        self.callers_stop.set(true);
        let unanswered =
            || (self.busy_callers.get() > 0).then(|| "a caller's events are never taken".into());
        self.wait_until_none(SETTLES_WITHIN, unanswered).await;
        self.cluster.borrow_mut().stuck_partition = None;
        let waiting = || {
            self.history
                .borrow()
                .decision()
                .filter(|decision| !decision.is_at_rest())
                .map(|decision| format!("keys stay deferred: {:?}", decision.overflow))
        };
        self.wait_until_none(SETTLES_WITHIN, waiting).await;
        // Only with overflow do consumers lag that long.
        sleep(if self.scenario.has_overflow {
            consumers::LONGEST_LAG + Duration::from_secs(1)
        } else {
            Duration::from_secs(6)
        })
        .await;
        self.verdict.borrow_mut().get_or_insert(Ok(()));
    }
}
