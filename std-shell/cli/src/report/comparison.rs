//! The sections that set the allocators side by side.

use std::fmt::{self, Write};

use couloir::{Mode, format_size as size};

use super::charts;
use super::html::{end_table, kind_name, row_heading, section, subject_class, subject_title, table};
use super::study::{Finding, Study, Subject};
use crate::baseline::STREAM_CAVEAT;
use crate::layout::{Kind, Layout};
use crate::trace::Trace;
use crate::words::percent;

pub(super) fn write(html: &mut String, trace: &Trace, study: &Study) -> fmt::Result {
    if study.has_replays() {
        devices(html, trace, study)?;
        timeline(html, trace, study)?;
    }
    let layouts: Vec<_> =
        study.findings.iter().filter_map(|finding| Some((finding, finding.layout.as_ref()?))).collect();
    if layouts.is_empty() {
        return Ok(());
    }
    let is_present = |&kind: &Kind| {
        kind != Kind::Kept || layouts.iter().any(|(_, layout)| layout.totals()[kind as usize] > 0)
    };
    let kinds: Vec<Kind> = Kind::ALL.into_iter().filter(is_present).collect();
    let moment = if study.has_replays() { "at the peak" } else { "in the final state" };
    breakdown(html, &layouts, &kinds, moment)?;
    maps(html, &layouts, &kinds, moment)
}

fn devices(html: &mut String, trace: &Trace, study: &Study) -> fmt::Result {
    let mut note = "Pressed by a small device, every allocator gives back its cache and tries again. With no limit, it keeps more.".to_owned();
    note += match trace.failure {
        Some(failure) if failure.is_replayed => " The failed request counts for all but the real allocator.",
        Some(_) => " These figures leave out the failed request.",
        None => "",
    };
    if !study.findings.iter().all(|finding| finding.is_exact) {
        note +=
            " To save time the search stopped early: each size completes, and a somewhat smaller one may.";
    }
    if study.finding(Subject::Couloir(Mode::Tight)).is_none() {
        note +=
            " couloir's <code>tight</code> mode is left out: on this workload it goes on calling the driver.";
    }
    section(html, "devices", "The smallest device that completes", &note)?;
    table(html, &["Allocator", "", "Smallest device", "Peak held, no limit", "Peak live / held"])?;
    let largest = study.findings.iter().filter_map(|finding| finding.smallest_device).max().unwrap_or(0);
    for finding in &study.findings {
        let bar = percent(finding.smallest_device.unwrap_or(0), largest);
        let device = finding.smallest_device.map_or("–".to_owned(), size);
        let (heading, held) = (row_heading(finding.subject), finding.peak_held_bytes);
        let real = trace.recorded.as_ref().filter(|_| finding.subject == Subject::Recorded);
        let live = real.map_or(trace.summary.peak_live_bytes, |real| real.peak_live_bytes);
        write!(
            html,
            r#"{heading}<td class="fill"><div class="bar" style="width:{bar}"></div><td><b>{device}</b>"#
        )?;
        writeln!(html, "<td>{}<td>{}", size(held), percent(live, held))?;
    }
    end_table(html)?;
    if trace.summary.uses > 0 && trace.summary.streams > 1 {
        writeln!(html, r#"<p class="alert">{STREAM_CAVEAT} Go by the smallest device.</p>"#)?;
    }
    Ok(())
}

fn timeline(html: &mut String, trace: &Trace, study: &Study) -> fmt::Result {
    section(html, "time", "Live and held bytes over time", "With no limit. Time is counted in events.")?;
    html.push_str(r#"<ul class="legend"><li class="area">live"#);
    for Finding { subject, .. } in &study.findings {
        write!(html, r#"<li class="{}">{}"#, subject_class(*subject), subject_title(*subject))?;
    }
    html.push_str(r#"</ul><div class="wide">"#);
    charts::timeline(html, study, trace)?;
    writeln!(html, "</div>")
}

fn breakdown(
    html: &mut String,
    layouts: &[(&Finding, &Layout)],
    kinds: &[Kind],
    moment: &str,
) -> fmt::Result {
    let kept =
        if kinds.contains(&Kind::Kept) { "<b>Kept</b> bytes are free in a graph's pool. " } else { "" };
    let note = format!(
        "Taken {moment}. <b>Rounding</b> is what blocks get beyond their request. <b>Holes</b> are free \
        but share a page or segment with a block. <b>Pending</b> bytes are freed but may still be in use on a stream. \
        <b>Idle</b> pages and segments are wholly free. {kept}<b>Other times</b> is how much more is held at the allocator's own peak."
    );
    section(html, "difference", "Where the difference between held and live goes", &note)?;
    let titles = ["Live", "Rounding", "Holes", "Pending", "Idle", "Kept"];
    table(html, &[&["Allocator"], &titles[..kinds.len()], &["Other times", "Peak held"]].concat())?;
    for (finding, layout) in layouts {
        let totals = layout.totals();
        html.push_str(&row_heading(finding.subject));
        for (kind, bytes) in kinds.iter().zip(totals) {
            let is_unknown =
                finding.subject == Subject::Recorded && matches!(kind, Kind::Rounding | Kind::Pending);
            write!(html, "<td>{}", if is_unknown { "in holes".to_owned() } else { size(bytes) })?;
        }
        let other_times = finding.peak_held_bytes.saturating_sub(totals.iter().sum());
        writeln!(html, "<td>{}<td><b>{}</b>", size(other_times), size(finding.peak_held_bytes))?;
    }
    end_table(html)
}

fn maps(html: &mut String, layouts: &[(&Finding, &Layout)], kinds: &[Kind], moment: &str) -> fmt::Result {
    let note = "Held memory in address order, all to one scale. Addresses with no memory behind them are left out, \
        and a stitched block is drawn whole, at its second address.";
    section(html, "map", &format!("The address map {moment}"), note)?;
    let legend: String =
        kinds.iter().map(|&kind| format!(r#"<li class="{0}">{0}"#, kind_name(kind))).collect();
    write!(html, r#"<ul class="legend">{legend}</ul><div class="wide"><table class="maps">"#)?;
    let held = |layout: &Layout| layout.totals().iter().sum::<u64>();
    let widest = layouts.iter().map(|(_, layout)| held(layout)).max().unwrap_or(0);
    for (finding, layout) in layouts {
        write!(html, r#"{}<td class="fill">"#, row_heading(finding.subject))?;
        charts::address_map(html, layout, widest)?;
        writeln!(html, "<td>{}", size(held(layout)))?;
    }
    end_table(html)
}
