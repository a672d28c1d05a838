//! Retries for webhook senders that never retry. Each attempt is an ordinary request.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, header::CONTENT_ENCODING};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout_at},
};

use super::{Access, Options, Published, Request, publish};
use crate::{
    model::{ErrorCode, Outcome, RequestError, quote, reject},
    server::gateway::{Gateway, Place},
    system, tasks,
};

/// GitHub waits ten seconds.
const ANSWER_WITHIN: Duration = Duration::from_secs(8);
const RETRY_AFTER: Duration = Duration::from_millis(500);
const ID_HEADERS: [&str; 5] = [
    "x-github-delivery",
    "x-shopify-webhook-id",
    "webhook-id",
    "svix-id",
    "x-request-id",
];

type Answered = Result<Published, RequestError>;

pub struct Delivery {
    pub topic: String,
    pub access: Access,
    pub headers: HeaderMap,
    pub options: Options,
    /// Decompressed, and with its signature checked.
    pub content: Bytes,
}

pub struct Answer(oneshot::Receiver<Answered>);

impl Answer {
    pub async fn wait(self) -> Answered {
        self.0
            .await
            .unwrap_or_else(|_| Err(RequestError::of(ErrorCode::Internal)))
    }
}

impl Delivery {
    pub fn start(
        mut self,
        gateway: &Arc<Gateway>,
        arrived: Instant,
        keep_trying: Duration,
    ) -> Result<Answer, RequestError> {
        self.headers.remove(CONTENT_ENCODING);
        let header_bytes: usize = self
            .headers
            .iter()
            .map(|(name, value)| name.as_str().len() + value.len())
            .sum();
        let place = gateway.deliveries.add(
            &gateway.registry.budget,
            &self.caller(),
            &self.topic,
            self.content.len() + header_bytes,
        );
        let place = place.inspect_err(|error| self.report_dropped(gateway, &error.detail))?;
        let (sender, answer) = oneshot::channel();
        let gateway = gateway.clone();
        tasks::spawn_supervised("delivery", async move {
            self.run(&gateway, &place, sender, arrived, keep_trying)
                .await;
        });
        Ok(Answer(answer))
    }

    async fn run(
        &self,
        gateway: &Arc<Gateway>,
        place: &Place,
        sender: oneshot::Sender<Answered>,
        arrived: Instant,
        keep_trying: Duration,
    ) {
        let mut give_up = place.give_up.clone();
        let mut attempts = pin!(async {
            tokio::select! {
                biased;
                answered = self.attempts(gateway, place, arrived + keep_trying) => answered,
                _ = give_up.wait_for(|give_up| *give_up) => reject!(DeliveryInterrupted, "the gateway is stopping"),
            }
        });
        let answer_by =
            arrived + ANSWER_WITHIN.min(gateway.snapshot().loaded.config.request_timeout.0);
        if let Ok(answered) = timeout_at(answer_by.into(), &mut attempts).await {
            if let Some(error) = failure(&answered).filter(|error| error.code.retryable()) {
                self.report_dropped(gateway, &error.detail);
            }
            sender.send(answered).ok();
            return;
        }

        let caller = self.caller();
        let waiting = gateway
            .metrics
            .waiting_deliveries
            .with_label_values(&[&*caller]);
        waiting.inc();
        tracing::warn!(
            caller = &*caller,
            topic = self.topic,
            delivery = self.id(),
            "a delivery waits in memory"
        );
        let detail = format!(
            "the delivery is not known to be written yet; the gateway goes on trying for {}",
            humantime::format_duration(keep_trying)
        );
        sender
            .send(Err(RequestError {
                caller: Some(caller.clone()),
                ..RequestError::new(ErrorCode::StillTrying, detail)
            }))
            .ok();
        match failure(&attempts.await) {
            Some(error) => self.report_dropped(gateway, &error.detail),
            None => tracing::info!(
                caller = &*caller,
                topic = self.topic,
                delivery = self.id(),
                "a delivery that waited is written"
            ),
        }
        waiting.dec();
    }

    async fn attempts(&self, gateway: &Arc<Gateway>, place: &Place, until: Instant) -> Answered {
        let loaded = gateway.snapshot().loaded.clone();
        // Under `order_by` a delivery waits for its predecessor, which must not be queued behind it.
        let sorts_itself = loaded
            .entry_for(&self.topic)
            .is_some_and(|entry| entry.settings.order_by.is_some());
        let request_timeout = loaded.config.request_timeout.0;
        drop(loaded);
        let mut _turn = None;
        if !sorts_itself {
            let Ok(turn) = timeout_at(until.into(), place.turn.lock()).await else {
                reject!(
                    EarlierEventFailed,
                    "an earlier delivery was not written within `keep_trying`"
                )
            };
            _turn = Some(turn);
        }
        // Set once an attempt may have written something: the time until which a repeat would be recognised.
        let mut safe_until = None;
        loop {
            let started = system::now();
            let request = Request {
                topic: &self.topic,
                headers: self.headers.clone(),
                options: Ok(self.options.clone()),
                access: Some(self.access.clone()),
            };
            let answered = publish(gateway, request, self.content.clone()).await;
            if !failure(&answered).is_some_and(|error| error.code.retryable()) {
                return answered;
            }
            if let Some(window) = answered.as_ref().ok().and_then(window_of_repeats) {
                safe_until.get_or_insert(started + window.saturating_sub(request_timeout));
            }
            if system::now() + RETRY_AFTER >= safe_until.unwrap_or(until).min(until) {
                return answered;
            }
            drop(answered);
            sleep(RETRY_AFTER).await;
        }
    }

    fn caller(&self) -> Arc<str> {
        self.access.caller_name().unwrap_or_default()
    }

    /// It is the sender's text, so it is cut short and escaped.
    fn id(&self) -> String {
        let id = ID_HEADERS.iter().find_map(|name| self.headers.get(*name));
        quote(id.map_or(&[][..], |id| id.as_bytes()))
            .trim_matches('"')
            .to_owned()
    }

    fn report_dropped(&self, gateway: &Gateway, cause: &str) {
        let caller = self.caller();
        gateway
            .metrics
            .dropped_deliveries
            .with_label_values(&[&*caller])
            .inc();
        tracing::error!(
            caller = &*caller,
            topic = self.topic,
            delivery = self.id(),
            cause,
            "a delivery is dropped; have its sender deliver it again"
        );
    }
}

/// A failure that another attempt could mend comes first.
fn failure(answered: &Answered) -> Option<RequestError> {
    match answered {
        Err(error) => Some(error.clone()),
        Ok(published) => {
            let code = published
                .outcomes()
                .filter_map(Outcome::failure)
                .max_by_key(|code| code.retryable())?;
            Some(RequestError::of(code))
        }
    }
}

/// For how long the topics that may have some of the events would recognise them. `None` if none has any.
fn window_of_repeats(published: &Published) -> Option<Duration> {
    let touched = published.parts.iter().filter(|part| {
        let mut outcomes = part.outcomes.iter().flatten();
        outcomes.any(|outcome| matches!(outcome, Outcome::Written { .. } | Outcome::Unknown(_)))
    });
    touched
        .map(|part| {
            let is_once =
                part.served.entry.settings.delivery == crate::config::Delivery::ExactlyOnce;
            let settings = part.served.owner_settings().filter(|_| is_once);
            settings.map_or(Duration::ZERO, |settings| settings.window.0)
        })
        .min()
}
