//! Traces as people bring them.

use std::io::Read;

use couloir_cli::trace::{Event, Trace, limits, load};

use crate::recording::RECORDING;
use crate::support::{assert_says, events, gzip, read, recorded_path, refusal};

pub(crate) const CLEAN: &str = "op,id,bytes,stream\nalloc,0,1048576,0\nalloc,1,2048,1\nuse,0,,1\nfree,0,,\nstep,,,\nalloc,2,512,0\nfree,1,,\n";

const EVENTS: [Event; 7] = [
    Event::alloc(0, 1_048_576, 0),
    Event::alloc(1, 2048, 1),
    Event::Use { slot: 0, stream: 1 },
    Event::Free { slot: 0 },
    Event::Step,
    Event::alloc(0, 512, 0),
    Event::Free { slot: 1 },
];

/// Rewrites each row of the clean file from its number and cells.
fn rows(rewrite: impl Fn(usize, [&str; 4]) -> String) -> String {
    let cells = |line: &'static str| line.split(',').collect::<Vec<_>>().try_into().unwrap();
    CLEAN.lines().enumerate().map(|(number, line)| rewrite(number, cells(line)) + "\n").collect()
}

fn below_header(rewrite: impl Fn([&str; 4]) -> String) -> String {
    rows(|number, cells| if number == 0 { cells.join(",") } else { rewrite(cells) })
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let float = |cell: &str| if cell.is_empty() { "NaN".to_owned() } else { format!("{cell}.0") };
    let texts = [
        CLEAN.to_owned(),
        CLEAN.trim_end().to_owned(),
        CLEAN.to_uppercase(),
        format!("\u{feff}{CLEAN}"),
        format!("{CLEAN},,,\n  \n\n"),
        format!("sep=;\nA \"title, of id\n\n{}", CLEAN.replace(',', ";")),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\r\r\n"),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace(",,,\n", "\n").replace(",,\n", "\n").trim_end().to_owned(),
        CLEAN.replace(',', ";").replace("2048", "2048,00"),
        CLEAN.replace("free,0", "free,0x0").replace("512", "0x200"),
        CLEAN.replace("alloc,2", "alloc,0").replace(",0,", ",0x7F00AB000000,"),
        CLEAN.replace(",0,", ",7e12,"),
        CLEAN.replace(",0,", ",weights,").replace(",1\n", ",-1\n"),
        rows(|_, cells| format!("\"{}\"", cells.join("\";\""))),
        rows(|_, [op, id, bytes, stream]| format!("{stream},{bytes},{id},{op}")),
        rows(|number, cells| format!("{number},{},\"a, \"\"b\"\"\n\nc\"", cells.join(","))),
        below_header(|[op, id, bytes, stream]| {
            format!("{op},{},{},{}", float(id), float(bytes), float(stream))
        }),
        below_header(|cells| cells.map(|cell| if cell.is_empty() { "NA" } else { cell }).join(",")),
    ];
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(bytes).collect::<Vec<u8>>()
    };
    let binaries = [
        gzip(CLEAN),
        [gzip(&CLEAN[..30]), gzip(&CLEAN[30..])].concat(),
        utf16(u16::to_le_bytes),
        gzip(utf16(u16::to_be_bytes)),
        [b"Caf\xe9\n", CLEAN.as_bytes()].concat(),
    ];
    for file in texts.map(String::into_bytes).iter().chain(&binaries) {
        let trace = read(file);
        assert_eq!((events(&trace), trace.warnings), (EVENTS.to_vec(), vec![]), "{}", file.escape_ascii());
    }
}

#[test]
fn the_title_that_names_the_version_may_be_respelled() {
    for title in ["couloir_trace_2", "Couloir.Trace.2"] {
        assert_eq!(events(&read(RECORDING.replace("couloir-trace-2", title))), events(&read(RECORDING)));
    }
}

#[test]
fn a_retitled_column_is_named() {
    for title in ["queue", ""] {
        let warnings = read(CLEAN.replace("stream", title)).warnings;
        assert_eq!(warnings.len(), 1);
        assert_says(&warnings[0], "no `stream` column, so all is on one stream");
        let retitled = RECORDING.replace("couloir-trace-2", title);
        assert_says(&refusal(&retitled), "no `couloir-trace-2` column");
        let warnings = read(&retitled[..retitled.find("withdraw").unwrap()]).warnings;
        assert_eq!(warnings.len(), 1);
        assert_says(&warnings[0], "no `couloir-trace-2` column, so details");
    }
}

#[test]
fn a_file_with_no_stream_column_has_one_stream() {
    let trace = read(rows(|_, cells| cells[..3].join(",")));
    assert_eq!(
        (trace.summary.streams, trace.summary.peak_live_bytes, trace.warnings.len()),
        (1, 1_050_624, 0)
    );
}

#[test]
fn a_bad_row_gets_its_line_and_cause() {
    for (row, cause) in [
        ("malloc,5,1,0", "the op \"malloc\" is not"),
        ("#N/A,5,1,0", "the op \"#N/A\" is not"),
        ("\x1b[31m,5,1,0", "\\u{1b}"),
        ("op,id,bytes,stream", "a second header"),
        ("alloc,2,1,0", "\"2\" is allocated again"),
        ("free,1,,", "\"1\" is not live"),
        ("use,9,,1", "\"9\" is not live"),
        ("use,2,,", "`stream` is empty"),
        ("free,,,", "`id` is empty"),
        ("alloc,#REF!,1,0", "error mark"),
        ("alloc,5,,0", "needs a size"),
        ("alloc,5,0,0", "above 0"),
        ("alloc,5,-4,0", "no sign"),
        ("alloc,5,1.5,0", "not a whole number"),
        ("alloc,5,NaN,0", "needs a size"),
        ("alloc,5,\"1,024\",0", "plain digits"),
        ("alloc,5,1,9.45090E+13", "`stream` is \"9.45090E+13\", which may have been rounded"),
        ("alloc,5,1,9.4509E13", "may have been rounded"),
        ("malloc,5,1,\"two\nlines\"", "the op"),
        ("alloc,5,1.07E+09,0", "rounded by a spreadsheet"),
        ("alloc,5,1,024,0", "has 5 cells"),
        ("alloc,5,99999999999999999999,0", "64 bits"),
        ("alloc,5,18446744073709551615,0", "limit of 16.00 TiB"),
        ("alloc,\"5,1,0\nfree,5,,", "never closed"),
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            let message = refusal(format!("{CLEAN}\n{row}\n").replace('\n', line_end));
            assert_says(&message, "t: line 10: ");
            assert_says(&message, cause);
        }
    }
    assert_says(&refusal(RECORDING.replace("release,3", "release,3.000")), "line 12: `id` is \"3.000\"");
    assert_says(
        &refusal("op;id;bytes\nalloc;0;512.000\n"),
        "line 2: `bytes` is \"512.000\", which is ambiguous",
    );
}

#[test]
fn a_file_that_is_no_trace_says_what_it_is() {
    for (file, cause) in [
        (&b""[..], "empty"),
        (b"op,id,bytes,stream\n", "no allocation"),
        (b"alloc,0,1,0\n", "no header"),
        (b"title\nop,id,size\n", "line 2: the header has no `bytes` column"),
        (b"op,id,bytes,Bytes\n", "two `bytes` columns"),
        (b"op,id,bytes,stream,couloir-trace-3\n", "newer couloir"),
        (b"PK\x03\x04....", "zip"),
        (b"op|id|bytes\n", "with commas, semicolons or tabs"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (&gzip(format!("{:\0<257}{:\0<255}\n{CLEAN}", "trace.csv", "ustar")), "tar archive"),
        (&gzip(gzip(CLEAN)), "compressed twice"),
    ] {
        assert_says(&refusal(file), cause);
    }
}

#[test]
fn a_trace_cut_anywhere_replays_its_whole_rows_with_a_warning() {
    for length in CLEAN.find("alloc,1").unwrap()..CLEAN.len() {
        let (file, rest) = CLEAN.split_at(length);
        let trace = read(file);
        let whole_rows = file.matches('\n').count() - 1 + usize::from(rest.starts_with('\n'));
        assert_eq!(events(&trace), EVENTS[..whole_rows], "{file}");
        assert_eq!(trace.warnings.is_empty(), file.ends_with('\n') || rest.starts_with('\n'), "{file}");
    }
}

#[test]
fn gzip_data_that_is_cut_replays_but_damaged_data_does_not() {
    let path = recorded_path("mobilenet_edge");
    let (mut file, (whole, _)) = (std::fs::read(&path).unwrap(), load(&path).unwrap());
    let trace = read(&file[..file.len() / 2]);
    assert_says(&trace.warnings[0], "cut short");
    assert!(trace.summary.events > 10_000 && whole.starts_with(&events(&trace)));
    let checksum = file.len() - 6;
    file[checksum] ^= 1;
    assert_says(&refusal(file), "gzip data is damaged");
}

#[test]
fn a_long_trace_comes_back_from_disk_for_every_pass() {
    let row = |id: u64| format!("alloc,{id},{},0\nfree,{id},,\n", id + 1);
    let trace = read(format!("op,id,bytes,stream\n{}", (0..400_000).map(row).collect::<String>()));
    assert_eq!((trace.summary.slots, trace.summary.peak_event), (1, 799_998));
    let expected = (1..=400_000).flat_map(|bytes| [Event::alloc(0, bytes, 0), Event::Free { slot: 0 }]);
    for _ in 0..2 {
        assert!(trace.events().map(Result::unwrap).eq(expected.clone()));
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let streams: String = (0..=limits::STREAMS).map(|stream| format!("use,2,,{stream}\n")).collect();
    for (tail, cause) in [
        ("x".repeat(limits::ROW_BYTES as usize + 1), "line 9: the row is longer"),
        (format!("alloc,\"{}", "x\n".repeat(limits::ROW_BYTES as usize)), "a quote is opened"),
        (format!("alloc,{},1,0\n", "x".repeat(limits::NAME_BYTES + 1)), "limit of 256 bytes"),
        ("\n".repeat(limits::BLANK_LINES as usize + 1), "lines with no event"),
        (",,,\r\n".repeat(limits::BLANK_LINES as usize + 1), "lines with no event"),
        (streams, "limit of 65536 streams"),
    ] {
        assert_says(&refusal(format!("{CLEAN}{tail}")), cause);
    }
}

#[test]
fn an_endless_line_is_refused() {
    for (start, cause) in [("", "no header"), (CLEAN, "line 9: the row is longer")] {
        let endless = start.as_bytes().chain(std::io::repeat(b','));
        assert_says(&Trace::read("t", endless, None).unwrap_err().to_string(), cause);
    }
}

#[test]
fn a_gzip_bomb_is_refused() {
    let member = gzip(format!("step,,,{}\n", "x".repeat(1_000_000)));
    assert_says(&refusal([gzip(CLEAN), member.repeat(2000)].concat()), "100 times its size");
    let short_lines = gzip(format!("step,,,{}", "\n".repeat(500_000)));
    assert_says(&refusal([gzip(CLEAN), short_lines.repeat(30)].concat()), "100 times its size");
}
