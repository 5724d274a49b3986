//! Byte counts as people type and read them.

/// Why a text is not a size.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a size: {cause} (examples: 24GiB, 1.5 GB, 512m, 4096)")]
pub struct ParseSizeError {
    text: String,
    cause: &'static str,
}

/// Reads a size such as `24GiB`, `24G`, `1.5 GB`, `512m` or `4096`.
///
/// Letter case does not matter. Every unit is a power of 1,024, `GB` included, because that is how memory
/// is sold and reported: a 32 GB device has 32 GiB. A fraction of a unit is rounded down to whole bytes.
///
/// ```
/// assert_eq!(couloir::parse_size("1.5 GB"), Ok(3 << 29));
/// assert!(couloir::parse_size("1,5 GB").is_err());
/// ```
///
/// # Errors
///
/// The text has no number, an unknown unit or a comma that may be a decimal mark, or exceeds `u64`.
pub fn parse_size(text: &str) -> Result<u64, ParseSizeError> {
    parse(text).map_err(|cause| ParseSizeError { text: text.chars().take(40).collect(), cause })
}

const TOO_LARGE: &str = "it does not fit in 64 bits";

fn parse(text: &str) -> Result<u64, &'static str> {
    // Quotes survive in values that come from an environment file.
    let text = text.trim().trim_matches(['"', '\'']).trim().to_ascii_lowercase();
    if text.starts_with('-') {
        return Err("it is negative");
    }
    if let Some(hex) = text.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).map_err(|_| "it is not a 64-bit hexadecimal number");
    }
    let (number, rest) = text.split_at(text.find(|c| !"0123456789.,_".contains(c)).unwrap_or(text.len()));
    let (exponent, unit) = split_exponent(rest)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if !number.bytes().any(|b| b.is_ascii_digit()) || fraction.contains(['.', ',']) {
        return Err("it does not begin with a number");
    }
    let shift = unit_shift(unit.trim()).ok_or("its unit is not B, K, M, G, T or P")?;
    // "1,500 MB" is 1.5 MB in much of the world. A count of bytes has no decimals, so there it is clear.
    let commas = whole.matches(',').count();
    let in_thousands = whole.split(',').skip(1).all(|group| group.len() == 3);
    if !in_thousands || (commas == 1 && shift > 0 && fraction.is_empty()) {
        return Err("its comma is ambiguous, so use a point for decimals and nothing for thousands");
    }

    let fraction: Vec<u8> = fraction.bytes().filter(u8::is_ascii_digit).take(18).collect();
    let scaled = (whole.bytes().filter(u8::is_ascii_digit).chain(fraction.iter().copied()))
        .try_fold(0u128, |sum, digit| sum.checked_mul(10)?.checked_add(u128::from(digit - b'0')))
        .and_then(|digits| digits.checked_mul(1 << shift)?.checked_mul(10u128.checked_pow(exponent)?))
        .ok_or(TOO_LARGE)?;
    let divisor = 10u128.pow(fraction.len() as u32);
    if shift == 0 && scaled % divisor != 0 {
        return Err("a fraction needs a unit");
    }
    u64::try_from(scaled / divisor).map_err(|_| TOO_LARGE)
}

/// Splits the `e9` of `8e9` from what follows it.
fn split_exponent(text: &str) -> Result<(u32, &str), &'static str> {
    let Some(rest) = text.strip_prefix("e+").or_else(|| text.strip_prefix('e')) else { return Ok((0, text)) };
    match rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()) {
        0 => Ok((0, text)),
        end => Ok((rest[..end].parse().map_err(|_| TOO_LARGE)?, &rest[end..])),
    }
}

fn unit_shift(unit: &str) -> Option<u32> {
    if matches!(unit, "" | "b" | "byte" | "bytes") {
        return Some(0);
    }
    let power = "kmgtp".find(unit.chars().next()?)? as u32 + 1;
    matches!(&unit[1..], "" | "b" | "i" | "ib").then_some(10 * power)
}

/// Writes a byte count for people: `512 B`, `1.50 KiB`, `24.00 GiB`.
#[must_use]
pub fn format_size(bytes: u64) -> String {
    couloir_core::Bytes(bytes).to_string()
}
