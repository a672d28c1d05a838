//! Reads the ids and positions that moved keys have left behind in their old partition.

use std::time::Duration;

use super::{OwnedTopic, offset_metadata::OffsetMetadata, recovery::RecoveryError};
use crate::{
    model::{ONCE_HEADER, OnceHeader},
    producer::core::DedupWindow,
};

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(200);

impl OwnedTopic {
    /// Gives the producer what `partition` holds before `end`, of the records that `may_have_left` picks by key and
    /// value. It tries until it succeeds.
    pub async fn inherit(
        &self,
        partition: u32,
        end: i64,
        may_have_left: impl Fn(Option<&[u8]>, Option<&[u8]>) -> bool,
    ) {
        let window = loop {
            match self.read_window(partition, end, &may_have_left).await {
                Ok(window) => break window,
                Err(_) if self.is_stopped() => return,
                Err(error) => {
                    tracing::debug!(%error, partition, "cannot read the ids of moved keys");
                    self.shared.metadata.request_refresh();
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        };
        let key = self.key;
        self.shared
            .producer
            .with_partitions(move |partitions, _| partitions.inherit(key, partition, window))
            .await;
    }

    async fn read_window(
        &self,
        partition: u32,
        end: i64,
        may_have_left: &impl Fn(Option<&[u8]>, Option<&[u8]>) -> bool,
    ) -> Result<DedupWindow, RecoveryError> {
        let _turn = self.shared.reads.acquire().await;
        let log = self
            .shared
            .metadata
            .partition_log(&self.cached, partition)?;
        let offsets = log.offsets().await?;
        let committed = self
            .group
            .offsets()
            .fetch(self.cached.name(), [partition])
            .await?
            .remove(&partition);
        let metadata = committed
            .as_ref()
            .and_then(|committed| OffsetMetadata::parse(&committed.metadata));
        let start = metadata.map_or(offsets.start, |metadata| {
            metadata.window_start.max(offsets.start)
        });
        let now_seconds = jiff::Timestamp::now().as_second() as u32;
        let mut window = DedupWindow::new(self.window, start);
        let mut reader = log.read_from(start);
        while reader.position() < end.min(offsets.end) {
            for batch in reader.fetch().await? {
                for record in batch.records() {
                    if record.offset >= window.next_offset()
                        && let Some(header) = record.header(ONCE_HEADER)
                        && may_have_left(record.key, record.value)
                        && let Some(header) = OnceHeader::decode(header)?
                    {
                        window.remember(record.key, header, record.offset, now_seconds);
                    }
                }
            }
        }
        Ok(window)
    }
}
