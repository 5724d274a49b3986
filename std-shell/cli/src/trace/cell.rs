//! The values in cells, as spreadsheets and data-frame libraries write them.

use super::builder::Name;
use super::limits;

/// Strips spaces, stray byte-order marks, and quotes that came after a space.
pub(super) fn trim(cell: &[u8]) -> &[u8] {
    if cell.first().is_none_or(u8::is_ascii_alphanumeric) && cell.last().is_none_or(u8::is_ascii_alphanumeric)
    {
        return cell;
    }
    let padding = |c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\0' | '\x1a' | '\u{feff}');
    str::from_utf8(cell).map_or(cell.trim_ascii(), |text| text.trim_matches(padding).as_bytes())
}

/// Whether the cell is one of the ways to write "no value".
pub(super) fn is_missing(cell: &[u8]) -> bool {
    const MARKS: [&str; 9] = ["nan", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "-"];
    cell.first().is_none_or(|first| {
        !first.is_ascii_digit() && MARKS.iter().any(|mark| cell.eq_ignore_ascii_case(mark.as_bytes()))
    })
}

/// The cell as it may be shown on a terminal.
pub(super) fn quoted(cell: &[u8]) -> String {
    let shown = String::from_utf8_lossy(&cell[..cell.len().min(60)]);
    format!("{shown:?}{}", if cell.len() > 60 { "…" } else { "" })
}

/// An id or a stream. `16`, `16.0` and `0x10` are one name; what is not a number is taken as it is.
pub(super) fn name(cell: &[u8], separator: u8) -> Result<Name, String> {
    match number(cell, separator) {
        Ok(number) => Ok(Name::Number(number.value)),
        Err(_) if cell.len() > limits::NAME_BYTES => {
            Err(format!("{} is longer than the limit of {} bytes", quoted(cell), limits::NAME_BYTES))
        }
        Err(_) if cell.starts_with(b"#") && (cell.ends_with(b"!") || cell.ends_with(b"#")) => {
            Err(format!("{} is a spreadsheet's error mark, not a value", quoted(cell)))
        }
        Err(_) if cell.iter().all(u8::is_ascii_hexdigit) => Ok(Name::Text(cell.to_ascii_lowercase().into())),
        Err(_) => Ok(Name::Text(cell.into())),
    }
}

pub(super) struct Number {
    pub(super) value: u64,
    /// Its last digits are implied by an exponent, as in `1.07E+09`, so they may have been rounded away.
    pub(super) abridged: bool,
}

const NOT_WHOLE: &str = "is not a whole number";
const TOO_LARGE: &str = "does not fit in 64 bits";

/// A whole number. The file's `separator` says whether its decimal mark is known to be a point.
pub(super) fn number(cell: &[u8], separator: u8) -> Result<Number, &'static str> {
    let exact = |value| Number { value, abridged: false };
    if (1..20).contains(&cell.len()) && cell.iter().all(u8::is_ascii_digit) {
        return Ok(exact(cell.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'))));
    }
    let text = str::from_utf8(cell).map_err(|_| NOT_WHOLE)?;
    if let Some(hex) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        return u64::from_str_radix(hex, 16).map(exact).map_err(|_| "is not a 64-bit hexadecimal number");
    }
    if text.starts_with('-') {
        return Err("is negative");
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    if let Some((mantissa, exponent)) = text.split_once(['e', 'E']) {
        let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
        return decimal(whole, fraction, exponent.parse().map_err(|_| NOT_WHOLE)?);
    }
    let read_with = |point, comma| {
        let (whole, fraction) = text.split_once(point).unwrap_or((text, ""));
        decimal(&ungroup(whole, comma).ok_or(NOT_WHOLE)?, fraction, 0)
    };
    match (read_with('.', ','), separator) {
        (english, b',') => english,
        (english, _) => match (english, read_with(',', '.')) {
            (Ok(one), Ok(other)) if one.value != other.value => {
                Err("is ambiguous, since its mark may stand for thousands or decimals: save plain digits")
            }
            (one, other) => one.or(other),
        },
    }
}

/// Removes the marks between thousands, if that is where they stand.
fn ungroup(text: &str, mark: char) -> Option<String> {
    let groups = || text.split([mark, ' ', '\'', '_', '\u{a0}', '\u{202f}', '’']);
    let first = groups().next()?;
    let leads = first.len() == text.len() || ((1..=3).contains(&first.len()) && !first.starts_with('0'));
    (leads && groups().skip(1).all(|group| group.len() == 3)).then(|| groups().collect())
}

/// The value of `whole.fraction × 10^exponent`, with no floating point to lose digits.
fn decimal(whole: &str, fraction: &str, exponent: u8) -> Result<Number, &'static str> {
    let (kept, dropped) = fraction.as_bytes().split_at(fraction.len().min(exponent.into()));
    let digits = || whole.as_bytes().iter().chain(kept);
    if whole.is_empty() || !digits().all(u8::is_ascii_digit) || dropped.iter().any(|&digit| digit != b'0') {
        return Err(NOT_WHOLE);
    }
    let zeros = u32::from(exponent) - kept.len() as u32;
    let value = digits()
        .try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add(u64::from(digit - b'0')))
        .and_then(|value| value.checked_mul(10u64.checked_pow(zeros)?));
    Ok(Number { value: value.ok_or(TOO_LARGE)?, abridged: zeros > 0 })
}
