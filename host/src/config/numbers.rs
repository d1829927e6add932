//! Reports the numbers in plugin settings that would lose digits when parsed as floats.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::diagnostics::Diagnostics;

#[derive(Deserialize)]
struct Pipeline {
    routes: Vec<Route>,
}

#[derive(Deserialize)]
struct Route {
    transforms: Option<Spanned<Node>>,
}

enum Node {
    Float(f64),
    Other(Vec<Spanned<Node>>),
}

pub fn validate(yaml: &str, diagnostics: &mut Diagnostics) {
    let yaml = yaml.trim_start_matches('\u{feff}');
    // `file::parse` reports all other errors.
    let routes = serde_saphyr::from_str(yaml).map_or_else(|_| Vec::new(), |file: Pipeline| file.routes);
    let mut nodes: Vec<Spanned<Node>> = routes.into_iter().filter_map(|route| route.transforms).collect();
    while let Some(node) = nodes.pop() {
        let span = node.defined.span();
        let get_literal = || {
            let start = usize::try_from(span.byte_offset()?).ok()?;
            yaml.get(start..start + usize::try_from(span.byte_len()?).ok()?)
        };
        match node.value {
            Node::Other(children) => nodes.extend(children),
            Node::Float(number) if get_literal().is_some_and(|literal| !is_exact(literal, number)) => {
                diagnostics.add_at_line(
                    node.referenced.line(),
                    "a number would lose digits or leading zeros; put it in quotes",
                );
            }
            Node::Float(_) => {}
        }
    }
}

fn is_exact(literal: &str, number: f64) -> bool {
    let get_significant_digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(|character: char| !character.is_ascii_digit(), "").trim_matches('0').to_owned()
    };
    let has_leading_zero =
        matches!(literal.trim_start_matches(['-', '+']).as_bytes(), [b'0', b'0'..=b'9', ..]);
    !has_leading_zero && get_significant_digits(literal) == get_significant_digits(&format!("{number:e}"))
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E: Error>(self $(, _: $kind)?) -> Result<Node, E> {
            Ok(Node::Other(Vec::new()))
        })*
    };
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("settings")
    }

    visit_scalars!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_str(&str)
    );

    fn visit_f64<E: Error>(self, number: f64) -> Result<Node, E> {
        Ok(Node::Float(number))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Node, A::Error> {
        let members = std::iter::from_fn(|| members.next_entry::<IgnoredAny, _>().transpose());
        members.map(|member| Ok(member?.1)).collect::<Result<_, _>>().map(Node::Other)
    }
}
