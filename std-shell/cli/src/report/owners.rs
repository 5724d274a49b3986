//! The sections that say who holds the memory.

use couloir::format_size as size;
use maud::{Markup, Render, html};

use super::html::{section, table};
use crate::holders::{Growth, Holder, Holdings, Owner};
use crate::trace::{Evidence, Frame, Trace};
use crate::verdict::{Diagnosis, callers, owner_text};
use crate::words::{count, percent, printable};

/// The most rows of those who hold memory outside the allocator.
const OTHERS: usize = 12;

pub(super) fn at_failure(trace: &Trace, diagnosis: &Diagnosis) -> Markup {
    let Some(verdict) = &diagnosis.verdict else { return Markup::default() };
    let note = format!("It asked for {}. The innermost call is first.", size(verdict.failure.bytes));
    html! {
        @if verdict.failure.origin > 0 {
            (section("request", "The failed request", note))
            (stack(trace, verdict.failure.origin))
        }
        (holdings(trace, &verdict.holdings, "failure", "The largest holders when it failed"))
    }
}

pub(super) fn at_peak(trace: &Trace, diagnosis: &Diagnosis) -> Markup {
    let title = match (trace.evidence, trace.failure) {
        (_, Some(failure)) if failure.is_replayed && failure.event == trace.summary.peak_event => {
            return Markup::default();
        }
        (Evidence::FinalState, None) => "The largest holders in the final state",
        _ => "The largest holders at the peak",
    };
    holdings(trace, &diagnosis.at_peak, "holders", title)
}

pub(super) fn growth(trace: &Trace, growth: &[Growth]) -> Markup {
    let note = format!(
        "These had more bytes live at the end of each step than at the end of the one before. \
        The trace has {} steps.",
        count(trace.summary.steps)
    );
    html! {
        @if !growth.is_empty() {
            (section("growth", "Holders that grow from step to step", note))
            (table(&["Holder", "Steps in a row", "Gain a step", "Held after them"], html! {
                @for &Growth { owner, steps, gained, bytes } in growth {
                    (row(owner_name(trace, owner), &[count(steps), size(gained / steps), size(bytes)]))
                }
            }))
        }
    }
}

pub(super) fn outside(trace: &Trace) -> Markup {
    let others = trace.recorded.as_ref().map_or(&[][..], |recorded| &recorded.others);
    let rest = others.iter().skip(OTHERS).map(|&(_, bytes)| bytes).reduce(u64::saturating_add);
    let note = "The device's other users, each at its own peak. No other figure here includes them, \
        so a device needs room for these too.";
    html! {
        @if !others.is_empty() {
            (section("outside", "Held outside the allocator", note))
            (table(&["Holder", "Most reserved"], html! {
                @for (name, bytes) in others.iter().take(OTHERS) { (row(printable(name), &[size(*bytes)])) }
                @if let Some(bytes) = rest { (row("All others", &[size(bytes)])) }
            }))
        }
    }
}

fn holdings(trace: &Trace, holdings: &Holdings, id: &str, title: &str) -> Markup {
    let Holdings { holders, live_bytes, kept_bytes, .. } = holdings;
    let note = match holders.iter().any(|holder| holder.owner.size.is_none()) {
        true => {
            "Live blocks, grouped by the call stack, operator or tag that they came from. \
            Open a row for its frames. Blocks that have none are grouped by size."
        }
        false => "Live blocks, grouped by size. A recording with stack frames groups them by caller.",
    };
    let total = live_bytes + kept_bytes;
    let inherited = trace.recorded.as_ref().map_or(0, |recorded| recorded.inherited_blocks as u64);
    let rest = live_bytes - holders.iter().map(|holder| holder.bytes).sum::<u64>();
    let rows = html! {
        @for &Holder { owner, blocks, bytes, first_event } in holders {
            @let name = html! {
                (owner_name(trace, owner))
                @if owner.size.is_some() {
                    " " small {
                        "the oldest from "
                        @if first_event < inherited { "before the recording" }
                        @else { "event " (count(first_event + 1)) }
                    }
                }
            };
            (row(name, &[count(blocks), size(bytes), percent(bytes, total)]))
        }
        @for (name, bytes) in [("All others", rest), ("Freed, and kept by graphs", *kept_bytes)] {
            @if bytes > 0 { (row(name, &[String::new(), size(bytes), percent(bytes, total)])) }
        }
    };
    html! {
        (section(id, title, note))
        (table(&["Holder", "Blocks", "Bytes", "Share"], rows))
    }
}

fn row(holder: impl Render, figures: &[String]) -> Markup {
    html! { tr { td.holder { (holder) } @for figure in figures { td { (figure) } } } }
}

/// The owner's callers, which open to show the whole stack if that says more.
fn owner_name(trace: &Trace, owner: Owner) -> Markup {
    if owner.origin == 0 || owner.size.is_some() {
        return html! { (printable(&owner_text(trace, owner))) };
    }
    let summary = html! {
        @for (index, frame) in callers(trace, owner.origin).enumerate() {
            @if index > 0 { " from " }
            (printable(&frame.name))
            @if let Some(place) = frame.place() { " " small { (printable(&place)) } }
        }
    };
    let bare_names = callers(trace, owner.origin).filter(|frame| frame.file.is_empty());
    if trace.origins.frames(owner.origin).eq(bare_names) {
        return summary;
    }
    html! { details { summary { (summary) } (stack(trace, owner.origin)) } }
}

fn stack(trace: &Trace, origin: u32) -> Markup {
    let line = |frame: &Frame| match frame.file.is_empty() {
        true => printable(&frame.name),
        false => printable(&format!("{}  {}:{}", frame.name, frame.file, frame.line)),
    };
    html! { pre { (trace.origins.frames(origin).map(line).collect::<Vec<_>>().join("\n")) } }
}
