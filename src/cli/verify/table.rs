//! A report as text for a terminal.

use super::Report;

impl Report {
    pub fn table(&self) -> String {
        let counts = [
            ("requests", self.requests),
            ("  with a failure", self.failed_requests),
            ("events", self.sent),
            ("  written", self.written),
            ("    deferred", self.deferred),
            ("  not_written", self.not_written),
            ("  unknown", self.unknown),
            ("    in the log", self.unknown_in_log),
            ("    behind later events", self.unknown_behind_later),
            ("anomalies", self.anomalies.values().sum()),
        ];
        let anomalies = self
            .anomalies
            .iter()
            .map(|(anomaly, count)| (format!("  {}", crate::config::word(anomaly)), *count));
        let rows = counts
            .map(|(name, count)| (name.to_owned(), count))
            .into_iter()
            .chain(anomalies);
        let conclusion = match (self.passed, self.written) {
            (true, _) => "Passed: every promise was kept.",
            (false, 0) => "Failed: no write was acknowledged, so nothing is shown.",
            (false, _) => "Failed.",
        };
        let lines = rows
            .map(|(name, count)| format!("{name:<26}{count:>12}"))
            .chain(self.examples.iter().cloned());
        lines
            .chain([conclusion.to_owned()])
            .map(|line| line + "\n")
            .collect()
    }
}
