//! The sections that set the allocators side by side.

use couloir::format_size as size;
use maud::{Markup, html};

use super::charts;
use super::html::{kind_name, section, subject_class, subject_row, subject_title, table};
use super::study::{Finding, Study, Subject};
use crate::baseline::STREAM_CAVEAT;
use crate::layout::{Kind, Layout};
use crate::trace::Trace;
use crate::words::percent;

pub(super) fn render(trace: &Trace, study: &Study) -> Markup {
    let layouts: Vec<_> =
        study.findings.iter().filter_map(|finding| Some((finding, finding.layout.as_ref()?))).collect();
    let is_present = |&kind: &Kind| {
        kind != Kind::Kept || layouts.iter().any(|(_, layout)| layout.totals()[kind as usize] > 0)
    };
    let kinds: Vec<Kind> = Kind::ALL.into_iter().filter(is_present).collect();
    let moment = if study.has_replays() { "at the peak" } else { "in the final state" };
    html! {
        @if study.has_replays() {
            (devices(trace, study))
            (timeline(trace, study))
        }
        @if !layouts.is_empty() {
            (breakdown(&layouts, &kinds, moment))
            (maps(&layouts, &kinds, moment))
        }
    }
}

fn devices(trace: &Trace, study: &Study) -> Markup {
    let note = html! {
        "Pressed by a small device, every allocator gives back its cache and tries again. "
        "With no limit, it keeps more."
        @match trace.failure {
            Some(failure) if failure.is_replayed => {
                " The failed request counts for all but the real allocator."
            }
            Some(_) => " These figures leave out the failed request.",
            None => {}
        }
        @if !study.findings.iter().all(|finding| finding.is_exact) {
            " To save time the search stopped early: each size completes, and a somewhat smaller one may."
        }
    };
    let largest = study.findings.iter().filter_map(|finding| finding.smallest_device).max().unwrap_or(0);
    let cells = |finding: &Finding| {
        let real = trace.recorded.as_ref().filter(|_| finding.subject == Subject::Recorded);
        let live = real.map_or(trace.summary.peak_live_bytes, |real| real.peak_live_bytes);
        html! {
            td.fill { div.bar style={ "width:" (percent(finding.smallest_device.unwrap_or(0), largest)) } {} }
            td { b { (finding.smallest_device.map_or("–".to_owned(), size)) } }
            td { (size(finding.peak_held_bytes)) }
            td { (percent(live, finding.peak_held_bytes)) }
        }
    };
    let rows = html! { @for finding in &study.findings { (subject_row(finding.subject, cells(finding))) } };
    html! {
        (section("devices", "The smallest device that completes", note))
        (table(&["Allocator", "", "Smallest device", "Peak held, no limit", "Peak live / held"], rows))
        @if trace.summary.uses > 0 && trace.summary.streams > 1 {
            p.alert { (STREAM_CAVEAT) " Go by the smallest device." }
        }
    }
}

fn timeline(trace: &Trace, study: &Study) -> Markup {
    html! {
        (section("time", "Live and held bytes over time", "With no limit. Time is counted in events."))
        ul.legend {
            li.area { "live" }
            @for &Finding { subject, .. } in &study.findings {
                li class=(subject_class(subject)) { (subject_title(subject)) }
            }
        }
        div.wide { (charts::timeline(study, trace)) }
    }
}

fn breakdown(layouts: &[(&Finding, &Layout)], kinds: &[Kind], moment: &str) -> Markup {
    let note = html! {
        "Taken " (moment) ". "
        b { "Rounding" } " is what blocks get beyond their request. "
        b { "Holes" } " are free but share a page or segment with a block. "
        b { "Pending" } " bytes are freed but may still be in use on a stream. "
        b { "Idle" } " pages and segments are wholly free. "
        @if kinds.contains(&Kind::Kept) { b { "Kept" } " bytes are free in a graph's pool. " }
        b { "Other times" } " is how much more is held at the allocator's own peak."
    };
    let titles = ["Live", "Rounding", "Holes", "Pending", "Idle", "Kept"];
    let columns = [&["Allocator"], &titles[..kinds.len()], &["Other times", "Peak held"]].concat();
    let rows = html! {
        @for (finding, layout) in layouts {
            @let (totals, is_recorded) = (layout.totals(), finding.subject == Subject::Recorded);
            (subject_row(finding.subject, html! {
                @for (kind, bytes) in kinds.iter().zip(totals) {
                    @let is_unknown = is_recorded && matches!(kind, Kind::Rounding | Kind::Pending);
                    td { @if is_unknown { "in holes" } @else { (size(bytes)) } }
                }
                td { (size(finding.peak_held_bytes.saturating_sub(totals.iter().sum()))) }
                td { b { (size(finding.peak_held_bytes)) } }
            }))
        }
    };
    html! {
        (section("difference", "Where the difference between held and live goes", note))
        (table(&columns, rows))
    }
}

fn maps(layouts: &[(&Finding, &Layout)], kinds: &[Kind], moment: &str) -> Markup {
    let note = "Held memory in address order, all to one scale. Addresses with no memory behind them are \
        left out, and a stitched block is drawn whole, at its second address.";
    let held = |layout: &Layout| layout.totals().iter().sum::<u64>();
    let widest = layouts.iter().map(|(_, layout)| held(layout)).max().unwrap_or(0);
    html! {
        (section("map", &format!("The address map {moment}"), note))
        ul.legend { @for &kind in kinds { li class=(kind_name(kind)) { (kind_name(kind)) } } }
        div.wide {
            table.maps {
                @for (finding, layout) in layouts {
                    (subject_row(finding.subject, html! {
                        td.fill { (charts::address_map(layout, widest)) }
                        td { (size(held(layout))) }
                    }))
                }
            }
        }
    }
}
