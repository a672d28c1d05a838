//! Which branch of a union a JSON value means.

use super::{
    Kind, Type, TypeId, Union,
    encode::{Encoder, Notation},
    scalars::{self, write_long},
};
use crate::{
    json::{self, Scanner},
    model::quote,
    schema::{Dialect, Misfit},
};

const PREFERENCES: u8 = 3;

/// A branch that a value fits.
struct Fit<'t> {
    branch: TypeId,
    /// Whether the value has every field itself.
    is_exact: bool,
    after: Scanner<'t>,
}

impl Encoder<'_> {
    pub fn union(&mut self, union: &Union, scanner: &mut Scanner) -> Result<(), Misfit> {
        if self.notation == Notation::Sent(Dialect::AvroJson) && scanner.peek() != Some(b'n') {
            let index = self.named_branch(union, scanner)?;
            return self.wrapped(union, index, scanner);
        }
        let misfit = match self.bare(union, scanner) {
            Ok(()) => return Ok(()),
            Err(misfit) => misfit,
        };
        if !union.has_lookalikes || self.notation == Notation::Default || self.allowance == 0 {
            return Err(misfit);
        }
        match self.named_branch(union, scanner) {
            Ok(index) => self.wrapped(union, index, scanner),
            Err(_) => Err(misfit),
        }
    }

    /// It reads and writes nothing unless it succeeds.
    fn bare<'t>(&mut self, union: &Union, scanner: &mut Scanner<'t>) -> Result<(), Misfit> {
        let first_byte = scanner.peek().unwrap_or_default();
        let takes_first = !union.has_lookalikes || self.notation == Notation::Default;
        let start = (self.out.len(), self.wrappers.len());
        // The branch that got furthest is the one that the sender most likely meant.
        let mut furthest: Option<(usize, Misfit)> = None;
        for preference in 0..PREFERENCES {
            let mut best: Option<Fit<'t>> = None;
            let mut rival = None;
            for (index, &branch) in union.branches.iter().enumerate() {
                let is_rival = |best: &Fit| look_alike(self.kind(best.branch), self.kind(branch));
                if preference_for(self.kind(branch), first_byte) != Some(preference)
                    || !best.as_ref().is_none_or(is_rival)
                {
                    continue;
                }
                let before = (self.out.len(), self.wrappers.len());
                let mut after = scanner.clone();
                let defaults = self.defaults;
                write_long(index as i64, self.out);
                let result = self.value(branch, &mut after);
                let read = after.position() - scanner.position();
                let is_exact = self.defaults == defaults;
                match (result, &best) {
                    (Ok(()), None) if takes_first => {
                        *scanner = after;
                        return Ok(());
                    }
                    (Ok(()), None) => {
                        best = Some(Fit {
                            branch,
                            is_exact,
                            after,
                        });
                        continue;
                    }
                    (Ok(()), Some(earlier)) if is_exact && !earlier.is_exact => {
                        self.out.drain(start.0..before.0);
                        self.wrappers.drain(start.1..before.1);
                        best = Some(Fit {
                            branch,
                            is_exact,
                            after,
                        });
                        rival = None;
                    }
                    (Ok(()), Some(earlier)) => {
                        rival = rival.or((is_exact == earlier.is_exact).then_some(branch));
                        self.take_back(before);
                    }
                    (Err(misfit), _) => {
                        if furthest.as_ref().is_none_or(|(most, _)| read > *most) {
                            furthest = Some((read, misfit));
                        }
                        self.take_back(before);
                    }
                }
                self.allowance = self.allowance.saturating_sub(1 + read);
                if self.allowance == 0 {
                    self.take_back(start);
                    return Err(Misfit::new("too many branches of nested unions look alike"));
                }
            }
            match (best, rival) {
                (None, _) => {}
                (Some(best), None) => {
                    *scanner = best.after;
                    return Ok(());
                }
                (Some(best), Some(rival)) => {
                    self.take_back(start);
                    let [one, other] =
                        [best.branch, rival].map(|branch| &self.avro.types[branch].name);
                    return Err(Misfit::new(format!(
                        "it fits both `{one}` and `{other}`; name the branch, as in {{\"{other}\": ...}}"
                    )));
                }
            }
        }
        Err(match furthest {
            Some((_, misfit)) => misfit,
            None => self.no_branch(union, scanner.clone().value()?),
        })
    }

    fn take_back(&mut self, (bytes, wrappers): (usize, usize)) {
        self.out.truncate(bytes);
        self.wrappers.truncate(wrappers);
    }

    fn no_branch(&self, union: &Union, found: &[u8]) -> Misfit {
        let kinds = union.branches.iter().map(|&branch| self.kind(branch));
        let mut expected: Vec<_> = kinds.map(scalars::expected).collect();
        expected.dedup();
        Misfit::new(format!(
            "expected {}, found {}",
            expected.join(" or "),
            json::kind(found)
        ))
    }

    /// The branch that an object with one member names.
    fn named_branch(&self, union: &Union, scanner: &Scanner) -> Result<usize, Misfit> {
        let names = || {
            union
                .branches
                .iter()
                .map(|&branch| self.avro.types[branch].name.as_str())
        };
        let unwrapped = || {
            let example = names().find(|name| *name != "null").unwrap_or_default();
            Misfit::new(format!(
                "Avro's JSON names a union's branch, as in {{\"{example}\": ...}}"
            ))
        };
        let mut scanner = scanner.clone();
        if scanner.peek() != Some(b'{') {
            return Err(unwrapped());
        }
        let mut chosen = None;
        scanner.members(|scanner, name| {
            let has_short_name = |(_, full): &(usize, &str)| {
                full.rsplit('.').next().map(str::as_bytes) == Some(&name)
            };
            let mut by_short_name = names().enumerate().filter(has_short_name);
            let index = names()
                .position(|full| full.as_bytes() == &*name)
                .or_else(|| {
                    let (index, _) = by_short_name.next()?;
                    by_short_name.next().is_none().then_some(index)
                });
            match index {
                Some(index) if chosen.replace(index).is_none() => Ok(scanner.value().map(drop)?),
                Some(_) => Err(unwrapped()),
                None => Err(Misfit::new(format!(
                    "{} does not name one branch of the union; {}",
                    quote(&name),
                    unwrapped().cause
                ))),
            }
        })?;
        chosen.ok_or_else(unwrapped)
    }

    fn wrapped(
        &mut self,
        union: &Union,
        index: usize,
        scanner: &mut Scanner,
    ) -> Result<(), Misfit> {
        let is_plain = self.notation == Notation::Sent(Dialect::Plain);
        let start = scanner.position();
        let mut value_end = start;
        write_long(index as i64, self.out);
        scanner.members(|scanner, _| {
            self.wrappers
                .extend(is_plain.then(|| start..scanner.position()));
            self.value(union.branches[index], scanner)?;
            value_end = scanner.position();
            Ok::<_, Misfit>(())
        })?;
        self.wrappers
            .extend(is_plain.then(|| value_end..scanner.position()));
        Ok(())
    }
}

/// Whether a value that fits both would mean something else in each. Between an int and a long, or a string and a
/// symbol, the choice changes nothing that was sent.
fn look_alike(one: &Kind, other: &Kind) -> bool {
    let has_unit = |kind: &Kind| {
        matches!(
            kind,
            Kind::Date | Kind::Time(_) | Kind::Timestamp(_) | Kind::LocalTimestamp(_)
        )
    };
    let is_number = |kind: &Kind| preference_for(kind, b'0') == Some(0);
    match (one, other) {
        (Kind::Record(_), Kind::Record(_))
        | (Kind::Enum(_), Kind::Enum(_))
        | (Kind::Bytes(_), Kind::Bytes(_)) => true,
        _ => is_number(one) && is_number(other) && (has_unit(one) || has_unit(other)),
    }
}

pub(super) fn has_lookalikes(types: &[Type], union: &Union) -> bool {
    // Without lookalikes, only a few kinds are ever kept, so a union of any length takes linear time.
    let mut kinds: Vec<&Kind> = Vec::new();
    for &branch in &union.branches {
        let kind = &types[branch].kind;
        if kinds.iter().any(|earlier| look_alike(earlier, kind)) {
            return true;
        }
        if !kinds
            .iter()
            .any(|&earlier| std::mem::discriminant(earlier) == std::mem::discriminant(kind))
        {
            kinds.push(kind);
        }
    }
    false
}

/// Whether a JSON value that begins with this byte can be of this kind, and in which round it is tried. An exact type
/// comes before a float, and a string before bytes that it would happen to be the base64 of.
fn preference_for(kind: &Kind, first_byte: u8) -> Option<u8> {
    let is_number = matches!(first_byte, b'-' | b'0'..=b'9');
    match (kind, first_byte) {
        (Kind::Null, b'n')
        | (Kind::Boolean, b't' | b'f')
        | (Kind::Array(_), b'[')
        | (Kind::Record(_), b'{') => Some(0),
        (Kind::Map(_), b'{') => Some(1),
        (Kind::Int | Kind::Long | Kind::Decimal { .. }, _) if is_number => Some(0),
        (Kind::Date | Kind::Time(_) | Kind::Timestamp(_) | Kind::LocalTimestamp(_), _)
            if is_number || first_byte == b'"' =>
        {
            Some(0)
        }
        (Kind::Double, _) if is_number => Some(1),
        (Kind::Float, _) if is_number => Some(2),
        (Kind::String | Kind::Enum(_) | Kind::UuidString | Kind::UuidBytes(_), b'"') => Some(0),
        (Kind::Decimal { .. } | Kind::Double | Kind::Float, b'"') => Some(1),
        (Kind::Bytes(_), b'"') => Some(2),
        _ => None,
    }
}
