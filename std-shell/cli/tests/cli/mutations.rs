//! Seeded damage to each kind of file: the reader refuses it, or gives a trace that keeps its promises.

use couloir_cli::trace::Trace;

use crate::csv_files::CLEAN;
use crate::logs::Run;
use crate::recording::RECORDING;
use crate::snapshots::begun_mid_run;
use crate::support::gzip;

fn survives_mutation(seed: u64, original: &[u8]) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..3000 {
        let mut file = original.to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..file.len());
            let end = (at + random.usize(1..20)).min(file.len());
            match random.u8(..5) {
                0 => file[at] = random.u8(..),
                1 => file[at] = original[random.usize(..original.len())],
                2 => file[at..end].fill(*random.choice(b"\0\xff9").unwrap()),
                3 => _ = file.splice(at..at, file[at..end].to_vec()),
                _ => _ = file.drain(at.max(1)..end.max(1)),
            }
        }
        match Trace::read("t", &file[..], None) {
            Ok(trace) => {
                trace.assert_consistent();
                accepted += 1;
            }
            Err(error) => {
                assert!(!error.to_string().contains(char::is_control), "{error:?}");
                refused += 1;
            }
        }
    }
    assert!(accepted > 20 && refused > 20, "{accepted} accepted and {refused} refused");
}

#[test]
fn damaged_text_is_refused_or_consistent() {
    survives_mutation(1, CLEAN.as_bytes());
    survives_mutation(2, CLEAN.replace(',', ";").replace("2048", "\"2048,00\"").as_bytes());
    survives_mutation(
        3,
        &format!("\u{feff}😀\n{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
}

#[test]
fn damaged_gzip_is_refused_or_consistent() {
    survives_mutation(4, &gzip(CLEAN));
}

#[test]
fn a_damaged_snapshot_is_refused_or_consistent() {
    survives_mutation(5, &begun_mid_run());
}

#[test]
fn a_damaged_log_or_recording_is_refused_or_consistent() {
    let run = Run::random(6, 12);
    for (seed, file) in (6..).zip([run.operators(), run.memscope(), run.chrome(), RECORDING.to_owned()]) {
        survives_mutation(seed, file.as_bytes());
    }
}
