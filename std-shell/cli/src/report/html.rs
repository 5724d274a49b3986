//! The pieces of HTML that the sections share.

use couloir::Mode;
use maud::{Markup, Render, html};

use super::study::Subject;
use crate::layout::Kind;

pub(super) fn section(id: &str, title: &str, note: impl Render) -> Markup {
    html! {
        h2 id=(id) { (title) }
        p.note { (note) }
    }
}

pub(super) fn table(columns: &[&str], rows: Markup) -> Markup {
    html! {
        div.wide {
            table {
                thead { tr { @for column in columns { th { (column) } } } }
                tbody { (rows) }
            }
        }
    }
}

pub(super) fn subject_title(subject: Subject) -> &'static str {
    match subject {
        Subject::Couloir(Mode::Tight) => "couloir tight",
        Subject::Couloir(_) => "couloir steady",
        Subject::Model(policy) => policy.title(),
        Subject::Recorded => "Real allocator",
    }
}

pub(super) fn subject_class(subject: Subject) -> &'static str {
    match subject {
        Subject::Couloir(Mode::Tight) => "tight",
        Subject::Couloir(_) => "steady",
        Subject::Model(policy) => policy.key(),
        Subject::Recorded => "recorded",
    }
}

/// A table row, headed by the allocator and where its figures come from.
pub(super) fn subject_row(subject: Subject, cells: Markup) -> Markup {
    let source = match subject {
        Subject::Couloir(_) => "replayed",
        Subject::Model(_) => "modelled",
        Subject::Recorded => "recorded",
    };
    html! {
        tr class=(subject_class(subject)) {
            th scope="row" { (subject_title(subject)) " " small { (source) } }
            (cells)
        }
    }
}

pub(super) fn kind_name(kind: Kind) -> &'static str {
    ["live", "rounding", "holes", "pending", "idle", "kept"][kind as usize]
}
