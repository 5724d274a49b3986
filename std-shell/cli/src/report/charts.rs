//! The report's drawings, as inline SVG that takes its colours from the style sheet.

use couloir::format_size;
use maud::{Markup, html};

use super::html::{kind_name, subject_class, subject_title};
use super::study::Study;
use crate::layout::{Kind, Layout};
use crate::trace::Trace;
use crate::words::count;

const LEFT: f64 = 76.0;
const TOP: f64 = 22.0;
const WIDTH: f64 = 876.0;
const HEIGHT: f64 = 270.0;
/// Columns across the widest address map.
const COLUMNS: u64 = 720;

/// Live bytes as an area, and each allocator's held bytes as a line.
pub(super) fn timeline(study: &Study, trace: &Trace) -> Markup {
    let summary = &trace.summary;
    let highest = study.findings.iter().map(|finding| finding.peak_held_bytes).max().unwrap_or(0).max(1);
    let tick = highest.div_ceil(7).checked_next_power_of_two().unwrap_or(highest);
    let ticks = highest.div_ceil(tick);
    let y = |bytes: u64| TOP + HEIGHT * (1.0 - bytes as f64 / (tick as f64 * ticks as f64));
    let x = |event: u64| LEFT + WIDTH * event as f64 / summary.events as f64;
    let bottom = y(0);
    let (event, name) =
        trace.failure.map_or((summary.peak_event, "peak"), |failure| (failure.event, "failure"));
    let mark = (x(event) + WIDTH / summary.events as f64 / 2.0).min(LEFT + WIDTH);
    let label = |x: f64, y: f64, anchor: &str, text: &str| {
        html! { text x=(format!("{x:.1}")) y=(format!("{y:.1}")) text-anchor=(anchor) { (text) } }
    };
    html! {
        svg #timeline viewBox="0 0 960 320" role="img" aria-label="Live and held bytes over time" {
            @for bytes in (0..=ticks).map(|index| index.saturating_mul(tick)) {
                path.grid d=(format!("M{LEFT} {:.1}h{WIDTH}", y(bytes))) {}
                (label(LEFT - 8.0, y(bytes) + 4.0, "end", &format_size(bytes).replace(".00", "")))
            }
            @for (event, anchor) in [(0, "start"), (summary.events / 2, "middle"), (summary.events, "end")] {
                (label(x(event), 312.0, anchor, &format!("event {}", count(event))))
            }
            path.area d=(format!("M{LEFT} {bottom}{}V{bottom}z", steps(&study.live, y))) {}
            @for finding in study.findings.iter().rev() {
                @let outline = format!("M{LEFT} {:.1}{}", y(finding.held[0]), steps(&finding.held, y));
                path.line.(subject_class(finding.subject)) d=(outline) {
                    @let peak = format_size(finding.peak_held_bytes);
                    title { (subject_title(finding.subject)) ": up to " (peak) }
                }
            }
            path.peak d=(format!("M{mark:.1} {}V{bottom}", TOP - 4.0)) {}
            (label(mark.clamp(LEFT + 14.0, LEFT + WIDTH - 14.0), 12.0, "middle", name))
        }
    }
}

/// A staircase across the plot, with one tread for each run of equal points.
fn steps(points: &[u64], y: impl Fn(u64) -> f64) -> String {
    let mut passed = 0;
    let tread = |run: &[u64]| {
        passed += run.len();
        format!("V{:.1}H{:.1}", y(run[0]), LEFT + WIDTH * passed as f64 / points.len() as f64)
    };
    points.chunk_by(|a, b| a == b).map(tread).collect()
}

/// Held memory from left to right. Each column stacks the kinds in its share of the addresses.
pub(super) fn address_map(layout: &Layout, widest: u64) -> Markup {
    let column_bytes = widest.div_ceil(COLUMNS).max(1);
    let (mut columns, mut offset) = (Vec::<[u64; 6]>::new(), 0);
    for &(kind, mut bytes) in layout.runs() {
        while bytes > 0 {
            let (column, taken) =
                ((offset / column_bytes) as usize, bytes.min(column_bytes - offset % column_bytes));
            columns.resize(column + 1, [0; 6]);
            columns[column][kind as usize] += taken;
            (offset, bytes) = (offset + taken, bytes - taken);
        }
    }
    // Each kind is drawn from the floor up to its own top, and then the kinds below are drawn over it.
    let kinds =
        Kind::ALL.into_iter().rev().filter(|&kind| columns.iter().any(|column| column[kind as usize] > 0));
    let outline = |kind: Kind| -> String {
        let top = |column: &[u64; 6]| {
            let share =
                column[..=kind as usize].iter().sum::<u64>() as f64 / column.iter().sum::<u64>() as f64;
            100 - (100.0 * share).round() as u8
        };
        let tops: Vec<u8> = columns.iter().map(top).collect();
        tops.chunk_by(|a, b| a == b).map(|run| format!("V{}h{}", run[0], run.len())).collect()
    };
    html! {
        svg.map viewBox={ "0 0 " (COLUMNS) " 100" } preserveAspectRatio="none" role="img"
            aria-label="Address map"
        {
            @for kind in kinds {
                path class=(kind_name(kind)) d={ "M0 100" (outline(kind)) "V100z" } {
                    title { (kind_name(kind)) }
                }
            }
        }
    }
}
