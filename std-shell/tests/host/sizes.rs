//! Sizes as text.

use couloir::{format_size, parse_size};

#[test]
fn sizes_are_read_as_people_type_them() {
    let sizes: [(u64, &[&str]); 7] = [
        (24 << 30, &["24GiB", "24G", "24 gb", " 24Gi ", "\t25165824 kB\n", "24_576M"]),
        (3 << 29, &["1.5 GB", "1.5G", "1536.0 MiB"]),
        (512 << 20, &["512m", "0.5G"]),
        (1 << 20, &["1048576", "1048576 B", "1048576.0", "1024k"]),
        (8_000_000_000, &["8e9", "0.8E+10 B"]),
        (102, &["0.1K"]),
        (u64::MAX, &["18446744073709551615"]),
    ];
    for (bytes, texts) in sizes {
        for text in texts {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }
}

#[test]
fn a_bad_size_names_its_cause() {
    for (text, cause) in [
        ("", "number"),
        ("GiB", "number"),
        ("1.2.3G", "number"),
        ("-1G", "sign"),
        ("1,5G", "comma"),
        ("1,500 MB", "comma"),
        ("24 gigs", "unit"),
        ("24é", "unit"),
        ("80%", "unit"),
        ("0x1B", "number"),
        ("0.8", "fraction"),
        ("18446744073709551616", "64 bits"),
        ("16384P", "64 bits"),
        ("1e99", "64 bits"),
    ] {
        let message = parse_size(text).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn sizes_are_written_in_the_largest_unit() {
    let written = [0, 1023, 1536, 1 << 20, 24 << 30, u64::MAX].map(format_size);
    assert_eq!(written, ["0 B", "1023 B", "1.50 KiB", "1.00 MiB", "24.00 GiB", "16.00 EiB"]);
}
