//! The sections that say who holds the memory.

use std::fmt::{self, Write};

use couloir::format_size as size;

use super::html::{end_table, escape, section, table};
use crate::holders::{Growth, Holder, Holdings, Owner};
use crate::trace::{Evidence, Frame, Trace};
use crate::verdict::{Diagnosis, callers, owner_text};
use crate::words::{count, percent};

/// The most rows of those who hold memory outside the allocator.
const OTHERS: usize = 12;

pub(super) fn at_failure(html: &mut String, trace: &Trace, diagnosis: &Diagnosis) -> fmt::Result {
    let Some(verdict) = &diagnosis.verdict else { return Ok(()) };
    if verdict.failure.origin > 0 {
        let note = format!("It asked for {}. The innermost call is first.", size(verdict.failure.bytes));
        section(html, "request", "The failed request", &note)?;
        stack(html, trace, verdict.failure.origin)?;
    }
    holdings(html, trace, &verdict.holdings, "failure", "The largest holders when it failed")
}

pub(super) fn at_peak(html: &mut String, trace: &Trace, diagnosis: &Diagnosis) -> fmt::Result {
    let title = match (trace.evidence, trace.failure) {
        (_, Some(failure)) if failure.is_replayed && failure.event == trace.summary.peak_event => {
            return Ok(());
        }
        (Evidence::FinalState, None) => "The largest holders in the final state",
        _ => "The largest holders at the peak",
    };
    holdings(html, trace, &diagnosis.at_peak, "holders", title)
}

pub(super) fn growth(html: &mut String, trace: &Trace, growth: &[Growth]) -> fmt::Result {
    if growth.is_empty() {
        return Ok(());
    }
    let note = format!(
        "These had more bytes live at the end of each step than at the end of the one before. The trace has {} steps.",
        count(trace.summary.steps)
    );
    section(html, "growth", "Holders that grow from step to step", &note)?;
    table(html, &["Holder", "Steps in a row", "Gain a step", "Held after them"])?;
    for &Growth { owner, steps, gained, bytes } in growth {
        row(html, trace, owner)?;
        writeln!(html, "<td>{}<td>{}<td>{}", count(steps), size(gained / steps), size(bytes))?;
    }
    end_table(html)
}

pub(super) fn outside(html: &mut String, trace: &Trace) -> fmt::Result {
    let Some(recorded) = trace.recorded.as_ref().filter(|recorded| !recorded.others.is_empty()) else {
        return Ok(());
    };
    let note = "The device's other users, each at its own peak. No other figure here includes them, so a device needs room for these too.";
    section(html, "outside", "Held outside the allocator", note)?;
    table(html, &["Holder", "Most reserved"])?;
    for (name, bytes) in recorded.others.iter().take(OTHERS) {
        writeln!(html, r#"<tr><td class="holder">{}<td>{}"#, escape(name), size(*bytes))?;
    }
    let rest = recorded.others.iter().skip(OTHERS).map(|&(_, bytes)| bytes).reduce(u64::saturating_add);
    rest.iter()
        .try_for_each(|&bytes| writeln!(html, r#"<tr><td class="holder">All others<td>{}"#, size(bytes)))?;
    end_table(html)
}

fn holdings(html: &mut String, trace: &Trace, holdings: &Holdings, id: &str, title: &str) -> fmt::Result {
    let Holdings { holders, live_bytes, kept_bytes, .. } = holdings;
    let note = match holders.iter().any(|holder| holder.owner.size.is_none()) {
        true => {
            "Live blocks, grouped by the call stack, operator or tag that they came from. Open a row for its frames. \
            Blocks that have none are grouped by size."
        }
        false => "Live blocks, grouped by size. A recording with stack frames groups them by caller.",
    };
    section(html, id, title, note)?;
    table(html, &["Holder", "Blocks", "Bytes", "Share"])?;
    let total = live_bytes + kept_bytes;
    for &Holder { owner, blocks, bytes, first_event } in holders {
        row(html, trace, owner)?;
        let inherited = trace.recorded.as_ref().map_or(0, |recorded| recorded.inherited_blocks as u64);
        match owner.size {
            Some(_) if first_event < inherited => {
                html.push_str(" <small>the oldest from before the recording</small>")
            }
            Some(_) => write!(html, " <small>the oldest from event {}</small>", count(first_event + 1))?,
            None => {}
        }
        writeln!(html, "<td>{}<td>{}<td>{}", count(blocks), size(bytes), percent(bytes, total))?;
    }
    let rest = live_bytes - holders.iter().map(|holder| holder.bytes).sum::<u64>();
    for (name, bytes) in [("All others", rest), ("Freed, and kept by graphs", *kept_bytes)] {
        if bytes > 0 {
            writeln!(
                html,
                r#"<tr><td class="holder">{name}<td><td>{}<td>{}"#,
                size(bytes),
                percent(bytes, total)
            )?;
        }
    }
    end_table(html)
}

/// Begins a row with the cell that names its owner.
fn row(html: &mut String, trace: &Trace, owner: Owner) -> fmt::Result {
    html.push_str(r#"<tr><td class="holder">"#);
    if owner.origin == 0 || owner.size.is_some() {
        return html.write_str(&escape(&owner_text(trace, owner)));
    }
    let place = |frame: &Frame| {
        let place = frame.place().map(|place| format!(" <small>{}</small>", escape(&place)));
        escape(&frame.name) + &place.unwrap_or_default()
    };
    let summary = callers(trace, owner.origin).map(place).collect::<Vec<_>>().join(" from ");
    if trace
        .origins
        .frames(owner.origin)
        .eq(callers(trace, owner.origin).filter(|frame| frame.file.is_empty()))
    {
        return html.write_str(&summary);
    }
    write!(html, "<details><summary>{summary}</summary>")?;
    stack(html, trace, owner.origin)?;
    html.write_str("</details>")
}

fn stack(html: &mut String, trace: &Trace, origin: u32) -> fmt::Result {
    let line = |frame: &Frame| match frame.file.is_empty() {
        true => escape(&frame.name),
        false => escape(&format!("{}  {}:{}", frame.name, frame.file, frame.line)),
    };
    write!(html, "<pre>{}</pre>", trace.origins.frames(origin).map(line).collect::<Vec<_>>().join("\n"))
}
