//! Templates that read the caller. Such a template gives each caller a prefix that no other caller's keys or topics have.

use super::{
    subject::Source,
    template::{Part, Template},
};
use crate::model::{Claims, RequestError, quote, reject};

fn claim_of(part: &Part) -> Option<&str> {
    match part {
        Part::FirstOf(sources) if let [Source::Caller(claim)] = &sources[..] => Some(claim),
        _ => None,
    }
}

fn reads_event(part: &Part) -> bool {
    matches!(part, Part::FirstOf(_)) && claim_of(part).is_none()
}

impl Template {
    pub fn reads_caller(&self) -> bool {
        self.sources()
            .any(|source| matches!(source, Source::Caller(_)))
    }

    /// Parts are not escaped, so a sender could otherwise choose a field's value that spells another's claim.
    pub(super) fn check_place_of_caller(&self) -> Result<(), &'static str> {
        let is_caller = |source: &&Source| matches!(source, Source::Caller(_));
        if self.sources().filter(is_caller).count() != self.0.iter().filter_map(claim_of).count() {
            return Err(
                "`caller:` must stand alone in its braces, or a caller without the claim could choose any value",
            );
        }
        if self
            .0
            .iter()
            .skip_while(|part| !reads_event(part))
            .any(|part| claim_of(part).is_some())
        {
            return Err(
                "put `caller:` before the parts that read the event, or a field's value could pass for another caller",
            );
        }
        if self
            .0
            .windows(2)
            .any(|pair| claim_of(&pair[0]).is_some() && matches!(pair[1], Part::FirstOf(_)))
        {
            return Err(
                "put a separator after `caller:`, or one caller's name could be the start of another's",
            );
        }
        Ok(())
    }

    /// Refuses a caller that lacks a claim, and any `text` that the template gives only for other callers.
    pub fn check_caller(&self, caller: &Claims, text: Option<&[u8]>) -> Result<(), RequestError> {
        let own_parts = self.0.iter().take_while(|part| !reads_event(part)).count();
        let mut prefix = String::new();
        for (index, part) in self.0[..own_parts].iter().enumerate() {
            let Some(claim) = claim_of(part) else {
                if let Part::Text(text) = part {
                    prefix += text;
                }
                continue;
            };
            let Some(value) = caller.get(claim) else {
                reject!(
                    Forbidden,
                    "the caller lacks the claim `{claim}`, which \"{self}\" needs"
                )
            };
            // With `a` and `a.b` as tenants, the first could write the second's keys.
            if let [Part::Text(separator), _, ..] = &self.0[index + 1..]
                && format!("{value}{separator}").find(separator.as_str()) != Some(value.len())
            {
                reject!(
                    Forbidden,
                    "the caller's claim `{claim}` is {}, which holds the separator of \"{self}\"",
                    quote(value)
                );
            }
            prefix += value;
        }
        let Some(text) = text else {
            return Ok(());
        };
        if own_parts == self.0.len() && text != prefix.as_bytes() {
            reject!(
                Forbidden,
                "{} is not the caller's own, which is {}",
                quote(text),
                quote(prefix)
            );
        }
        if !text.starts_with(prefix.as_bytes()) {
            reject!(
                Forbidden,
                "{} is not the caller's own, which start with {}",
                quote(text),
                quote(prefix)
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::Pointers;

    fn parse(text: &str) -> Result<Template, String> {
        Template::parse_key(text, &mut Pointers::default())
    }

    #[test]
    fn no_text_belongs_to_two_callers() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut word = |longest| {
            String::from_iter((0..rng.usize(1..=longest)).map(|_| ['a', 'b', '.'][rng.usize(..3)]))
        };
        for template in [
            "{caller:name}.{/k}",
            "{caller:name}..{/k}",
            "a{caller:name}.a.{/k}",
            "{caller:name}",
            "{caller:name}.",
        ] {
            let template = parse(template).unwrap();
            let mut owned = 0;
            for _ in 0..3000 {
                let (names, text) = ([word(2), word(3)], word(7));
                let owns = |name: &String| {
                    template
                        .check_caller(
                            &Claims::new(name, Default::default()),
                            Some(text.as_bytes()),
                        )
                        .is_ok()
                };
                assert!(
                    names[0] == names[1] || !names.iter().all(owns),
                    "{template} {names:?} {text}"
                );
                owned += usize::from(owns(&names[0]));
            }
            assert!(owned > 0, "{template}");
        }
    }

    #[test]
    fn a_template_that_a_caller_could_outwit_is_refused() {
        for (template, cause) in [
            ("{/k}.{caller:name}", "before"),
            ("{caller:name}{/k}", "separator"),
            ("{caller:tenant|/tenant}.{/k}", "alone"),
            ("{caller:}", "name a claim"),
        ] {
            assert!(parse(template).unwrap_err().contains(cause), "{template}");
        }
    }
}
