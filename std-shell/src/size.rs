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
/// is sold and reported: a 32 GB device has 32 GiB. A fraction of a unit is rounded to the nearest byte.
///
/// ```
/// assert_eq!(couloir::parse_size("1.5 GB"), Ok(3 << 29));
/// assert!(couloir::parse_size("1,5 GB").is_err());
/// ```
///
/// # Errors
///
/// The text has no number, an unknown unit, a sign, a comma or a fraction with no unit, or exceeds `u64`.
pub fn parse_size(text: &str) -> Result<u64, ParseSizeError> {
    size_in(text).map_err(|cause| ParseSizeError { text: text.chars().take(40).collect(), cause })
}

/// The same, with an error that does not allocate.
pub(crate) fn size_in(text: &str) -> Result<u64, &'static str> {
    // A bare "0.8" is meant as a share of the device, and would be rounded to one byte.
    let is_fraction = text.trim().parse().is_ok_and(|number: f64| number.fract() > 0.0);
    Err(match parse_size::Config::new().with_binary().parse_size(text.trim()) {
        Ok(_) if is_fraction => "a fraction needs a unit",
        Ok(bytes) => return Ok(bytes),
        Err(parse_size::Error::PosOverflow) => "it does not fit in 64 bits",
        Err(_) => "write a number with no sign or comma, and then any unit",
    })
}

/// Writes a byte count for people: `512 B`, `1.50 KiB`, `24.00 GiB`.
#[must_use]
pub fn format_size(bytes: u64) -> String {
    couloir_core::Bytes(bytes).to_string()
}
