//! Runs the tasks of all machines on one thread, in an order that the seed decides. A machine can be frozen or killed.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{future::LocalBoxFuture, task::AtomicWaker};
use parking_lot::Mutex;

use crate::system::simulated::{self, Host};

/// More than this at one moment is a task that never waits.
const MAX_ROUNDS_AT_ONE_MOMENT: u32 = 20_000;

/// One run of one replica's program. Its tasks end with it.
#[derive(Default)]
pub struct Process {
    pub host: RefCell<Option<Rc<dyn Host>>>,
    pub is_frozen: Cell<bool>,
}

struct Task {
    /// `None` for the world around the replicas.
    process: Option<Rc<Process>>,
    future: LocalBoxFuture<'static, ()>,
    waker: Waker,
}

#[derive(Default)]
struct Ready {
    tasks: Mutex<BTreeSet<u64>>,
    scheduler: AtomicWaker,
}

struct TaskWaker {
    id: u64,
    ready: Arc<Ready>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.ready.tasks.lock().insert(self.id);
        self.ready.scheduler.wake();
    }
}

#[derive(Default)]
pub struct Scheduler {
    tasks: RefCell<BTreeMap<u64, Task>>,
    next_id: Cell<u64>,
    ready: Arc<Ready>,
    /// The tasks that have yet to run before those that have been woken since.
    round: RefCell<Vec<u64>>,
}

impl Scheduler {
    pub fn spawn(&self, process: Option<Rc<Process>>, future: impl Future<Output = ()> + 'static) {
        let id = self.next_id.replace(self.next_id.get() + 1);
        let ready = self.ready.clone();
        let waker = Waker::from(Arc::new(TaskWaker { id, ready }));
        waker.wake_by_ref();
        let future = Box::pin(future);
        self.tasks.borrow_mut().insert(
            id,
            Task {
                process,
                future,
                waker,
            },
        );
    }

    fn is_of(task: &Task, process: &Rc<Process>) -> bool {
        task.process
            .as_ref()
            .is_some_and(|own| Rc::ptr_eq(own, process))
    }

    /// Stops the process once it has done what it can do at this moment. A process that stood still between two
    /// steps of one write is the same to everyone else as one whose request the network holds up.
    pub async fn freeze(&self, process: &Rc<Process>) {
        poll_fn(|context| {
            let tasks = self.tasks.borrow();

            let mut ready = self.ready.tasks.lock().clone();
            ready.extend(self.round.borrow().iter());
            if ready
                .iter()
                .any(|id| tasks.get(id).is_some_and(|task| Self::is_of(task, process)))
            {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            Poll::Ready(())
        })
        .await;
        process.is_frozen.set(true);
    }

    pub fn thaw(&self, process: &Rc<Process>) {
        process.is_frozen.set(false);
        for task in self
            .tasks
            .borrow()
            .values()
            .filter(|task| Self::is_of(task, process))
        {
            task.waker.wake_by_ref();
        }
    }

    pub fn kill(&self, process: &Rc<Process>) {
        self.drop_tasks(|task| Self::is_of(task, process));
        process.host.take();
    }

    /// A task that is dropped may start another, which has to go too.
    pub fn drop_tasks_of_all(&self) {
        self.drop_tasks(|_| true);
    }

    fn drop_tasks(&self, is_doomed: impl Fn(&Task) -> bool) {
        loop {
            let doomed: Vec<_> = self
                .tasks
                .borrow_mut()
                .extract_if(.., |_, task| is_doomed(task))
                .collect();
            if doomed.is_empty() {
                return;
            }
            for (_, task) in doomed {
                let outer = simulated::set_host(task.host());
                drop(task);
                simulated::set_host(outer);
            }
        }
    }

    /// Ends once `is_over` says so, or with an error if time can no longer pass.
    pub async fn run(&self, is_over: impl Fn() -> bool) -> Result<(), String> {
        poll_fn(|context| {
            self.ready.scheduler.register(context.waker());
            for _ in 0..MAX_ROUNDS_AT_ONE_MOMENT {
                if is_over() {
                    return Poll::Ready(Ok(()));
                }
                // Sorted first, since the order in which tokio wakes tasks is not the seed's.
                let mut round = Vec::from_iter(std::mem::take(&mut *self.ready.tasks.lock()));
                if round.is_empty() {
                    return Poll::Pending;
                }
                fastrand::shuffle(&mut round);
                self.round.replace(round);
                while let Some(id) = self.next_in_round() {
                    self.poll(id);
                }
            }
            Poll::Ready(Err("a task never waits".into()))
        })
        .await
    }

    fn next_in_round(&self) -> Option<u64> {
        self.round.borrow_mut().pop()
    }

    fn poll(&self, id: u64) {
        let Some(mut task) = self.tasks.borrow_mut().remove(&id) else {
            return;
        };
        if !task
            .process
            .as_ref()
            .is_some_and(|process| process.is_frozen.get())
        {
            let outer = simulated::set_host(task.host());
            let polled = task
                .future
                .as_mut()
                .poll(&mut Context::from_waker(&task.waker));
            if polled.is_ready() {
                drop(task);
                simulated::set_host(outer);
                return;
            }
            simulated::set_host(outer);
        }
        self.tasks.borrow_mut().insert(id, task);
    }
}

impl Task {
    fn host(&self) -> Option<Rc<dyn Host>> {
        self.process.as_ref()?.host.borrow().clone()
    }
}
