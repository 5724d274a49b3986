//! Rounding and ranges.

use couloir_core::{Range, round_down, round_up};

#[test]
fn rounding_is_checked() {
    assert_eq!(round_up(513, 512), Some(1024));
    assert_eq!(round_up(512, 512), Some(512));
    assert_eq!(round_down(1023, 512), Some(512));
    assert_eq!(round_up(u64::MAX - 510, 512), None);
    assert_eq!(round_up(u64::MAX, 1), Some(u64::MAX));
    for align in [0, 3, 768] {
        assert_eq!((round_up(5, align), round_down(5, align)), (None, None));
    }
}

#[test]
fn ranges_shrink_and_widen_to_pages() {
    let range = Range::between(100, 9000);
    assert_eq!(range.shrink_to(4096), Some(Range::new(4096, 4096)));
    assert_eq!(range.widen_to(4096), Some(Range::new(0, 12288)));
    assert_eq!(Range::between(100, 8191).shrink_to(4096), None);
    assert_eq!(Range::new(u64::MAX - 9, 10).widen_to(4096), None);
}

#[test]
fn containment_does_not_wrap() {
    let top = Range::new(u64::MAX - 9, 10);
    assert!(top.contains(u64::MAX) && !top.contains(0));
    assert!(top.covers(Range::new(u64::MAX, 1)) && !top.covers(Range::new(u64::MAX, 2)));
}
