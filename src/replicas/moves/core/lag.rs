//! How far each consumer group is behind on a topic.

use std::collections::{BTreeMap, BTreeSet};

use super::Survey;
use crate::{
    kafka::{GroupProgress, Members},
    text::counted,
    topics::skew::Report,
};

#[derive(Clone, Debug)]
pub struct GroupLag {
    pub name: String,
    /// `None` if it has none that Kafka shows.
    pub members: Option<usize>,
    /// By partition, the records that it has not committed.
    pub records: BTreeMap<u32, u64>,
}

impl GroupLag {
    /// The groups that are furthest behind come first.
    pub fn of(survey: &Survey) -> Result<Vec<Self>, String> {
        let unread = survey.unread(&survey.ends());
        let mut groups = Vec::new();
        for (name, progress) in &survey.groups {
            let progress = progress
                .as_ref()
                .map_err(|cause| format!("the group `{name}` cannot be described: {cause}"))?;
            let mut records =
                BTreeMap::from_iter(survey.offsets.keys().map(|&partition| (partition, 0)));
            records.extend(
                unread
                    .iter()
                    .filter(|left| left.group == *name)
                    .map(|left| (left.partition, left.records)),
            );
            groups.push(Self {
                name: name.clone(),
                members: count_members(progress),
                records,
            });
        }
        groups.sort_by_key(|group| std::cmp::Reverse(group.records.values().sum::<u64>()));
        Ok(groups)
    }

    /// Puts the groups' lag beside the load.
    pub fn add_to(report: &mut Report, groups: &Result<Vec<Self>, String>) {
        let groups = match groups {
            Ok(groups) => groups,
            Err(error) => return report.lag_error = Some(error.clone()),
        };
        for load in report.partitions.iter_mut().filter(|_| !groups.is_empty()) {
            let lags = groups.iter().filter_map(|group| {
                Some((group.name.clone(), *group.records.get(&load.partition)?))
            });
            load.lag = Some(lags.collect());
        }
        report.remedy_warning = groups.iter().find_map(|group| {
            too_few_members(&group.name, group.members?, report.partitions_with_remedy?)
        });
    }
}

pub fn count_members(group: &GroupProgress) -> Option<usize> {
    match &group.members {
        Members::Assigned(members) => Some(BTreeSet::from_iter(members.values()).len()),
        Members::None | Members::Hidden => None,
    }
}

/// A member works through its partitions in turn, so one that is given a hot partition holds up all its others.
pub fn too_few_members(group: &str, members: usize, partitions: usize) -> Option<String> {
    (members < partitions).then(|| {
        format!(
            "The group `{group}` has {} for {partitions} partitions, so whoever gets a busy partition also has others, which then wait behind it. Add members, or use `pace`.",
            counted(members as u64, "member")
        )
    })
}
