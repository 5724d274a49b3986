//! The pieces of HTML that the sections share.

use std::fmt::{self, Write};

use couloir::Mode;

use super::study::Subject;
use crate::layout::Kind;
use crate::words::printable;

/// A text from outside, as HTML that shows just that text.
pub(super) fn escape(text: &str) -> String {
    let replacements = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    replacements.into_iter().fold(printable(text), |text, (mark, entity)| text.replace(mark, entity))
}

pub(super) fn section(html: &mut String, id: &str, title: &str, note: &str) -> fmt::Result {
    writeln!(html, r#"<h2 id="{id}">{title}</h2><p class="note">{note}</p>"#)
}

pub(super) fn table(html: &mut String, columns: &[&str]) -> fmt::Result {
    write!(html, r#"<div class="wide"><table><thead><tr><th>{}<tbody>"#, columns.join("<th>"))
}

pub(super) fn end_table(html: &mut String) -> fmt::Result {
    writeln!(html, "</table></div>")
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

/// A table row's heading: the allocator, and where its figures come from.
pub(super) fn row_heading(subject: Subject) -> String {
    let source = match subject {
        Subject::Couloir(_) => "replayed",
        Subject::Model(_) => "modelled",
        Subject::Recorded => "recorded",
    };
    format!(
        r#"<tr class="{}"><th scope="row">{} <small>{source}</small>"#,
        subject_class(subject),
        subject_title(subject)
    )
}

pub(super) fn kind_name(kind: Kind) -> &'static str {
    ["live", "rounding", "holes", "pending", "idle", "kept"][kind as usize]
}
