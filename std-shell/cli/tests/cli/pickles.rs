//! Builds snapshots, and checks that a pickle is only ever data.

use couloir_cli::trace::limits;

use crate::support::{assert_says, gzip, refusal};

pub(crate) type Object = Vec<u8>;

pub(crate) fn text(text: &str) -> Object {
    [&b"X"[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

pub(crate) fn int(number: u64) -> Object {
    [&b"\x8a\x09"[..], &number.to_le_bytes(), b"\0"].concat()
}

pub(crate) fn list(items: &[Object]) -> Object {
    [&b"]("[..], &items.concat(), b"e"].concat()
}

pub(crate) fn dict(fields: &[(&str, Object)]) -> Object {
    let pairs: Vec<u8> = fields.iter().flat_map(|(key, value)| [text(key), value.clone()].concat()).collect();
    [&b"}("[..], &pairs, b"u"].concat()
}

pub(crate) fn pickle(object: &[u8]) -> Vec<u8> {
    [b"\x80\x04", object, b"."].concat()
}

#[test]
fn a_pickle_that_names_code_is_refused() {
    let by_line = [&b"cbuiltins\nprint\n"[..], &text("hello"), b"\x85R"].concat();
    let by_stack = [text("builtins"), text("print"), b"\x93)R".to_vec()].concat();
    for call in [by_line, by_stack] {
        assert_says(&refusal(pickle(&dict(&[("segments", call)]))), "nothing in it was run");
    }
}

#[test]
fn a_pickle_that_refers_to_itself_is_refused() {
    assert_says(&refusal(pickle(b"]\x94h\0a")), "refers to itself");
    let through_a_list = [&b"}\x94"[..], &text("device_traces"), b"]h\0as"].concat();
    assert_says(&refusal(pickle(&through_a_list)), "refers to itself");
}

#[test]
fn nesting_is_refused_just_past_its_limit() {
    let nested = |depth: usize| pickle(&[b"]".repeat(depth), b"a".repeat(depth - 1)].concat());
    let limit = usize::from(limits::PICKLE_DEPTH);
    assert_says(&refusal(nested(limit)), "not a PyTorch memory snapshot");
    for file in [nested(limit + 1), nested(500_000), pickle(&b"(".repeat(200))] {
        assert_says(&refusal(file), "nests deeper");
    }
    assert_says(&refusal(nested(2_000_000)), "limit of 1000000");
}

#[test]
fn a_small_pickle_cannot_stand_for_endless_work() {
    // 30,000 times one segment, which holds 30,000 times one block.
    let repeated = |item: Object| [&b"]("[..], &item, &b"2".repeat(30_000), b"e"].concat();
    let blocks = repeated(dict(&[("size", int(512))]));
    let segments = repeated(dict(&[("address", int(0)), ("total_size", int(512)), ("blocks", blocks)]));
    let traces = list(&[list(&[crate::snapshots::entry("alloc", 0, 1)])]);
    assert_says(
        &refusal(pickle(&dict(&[("segments", segments), ("device_traces", traces)]))),
        "repeats its own parts",
    );
}

#[test]
fn a_pickle_cannot_claim_memory_that_it_does_not_bring() {
    assert_says(&refusal(pickle(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f")), "cut short");
    assert_says(&refusal(pickle(b"Nr\xff\xff\xff\xff")), "damaged");
    let bomb = [gzip(b"\x80\x04X\xff\xff\xff\x7f"), gzip(vec![0; 1 << 20]).repeat(100)].concat();
    assert_says(&refusal(bomb), "100 times its size");
}
