//! Coalesces the pending operations on one document to the last operation for each address.

use foldhash::HashSet;

use super::operation::Address;

/// Keeps the last item for each address, and preserves the order: a retraction under one routing, or the undo of an old
/// part, must precede the write that replaces it.
pub fn coalesce_operations<'a, T>(items: &mut Vec<T>, get_address: impl Fn(&T) -> Address<'a>) {
    if items.len() > 1 {
        let mut seen_addresses = HashSet::default();
        items.reverse();
        items.retain(|item| seen_addresses.insert(get_address(item)));
        items.reverse();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::ids::TargetId;
    use crate::outbox::Part;

    /// Each step sets or removes the fields that its part's undo names, so parts overlap.
    fn apply_steps(steps: &[(Address, Option<u8>)]) -> BTreeMap<char, u8> {
        let mut document = BTreeMap::from([('a', 0), ('c', 0)]);
        for (address, body) in steps {
            for field in address.part.map_or("abcd", |part| part.undo).chars() {
                match body {
                    Some(value) => document.insert(field, *value),
                    None => document.remove(&field),
                };
            }
        }
        document
    }

    fn generate_address() -> impl Strategy<Value = Address<'static>> {
        prop::option::weighted(0.8, prop::sample::select(vec!["a", "ab", "bc", "d"])).prop_map(|undo| {
            Address {
                part: undo.map(|undo| Part { name: "fields", script: 1, undo }),
                ..Address::for_document(TargetId(0), b"k")
            }
        })
    }

    proptest! {
        #![proptest_config(crate::make_proptest_config())]

        #[test]
        fn coalesced_steps_leave_the_same_document(steps in prop::collection::vec((generate_address(), any::<Option<u8>>()), 0..20)) {
            let mut coalesced = steps.clone();
            coalesce_operations(&mut coalesced, |(address, _)| *address);
            prop_assert_eq!(apply_steps(&coalesced), apply_steps(&steps));
            prop_assert!(coalesced.len() <= 5);
        }
    }
}
