//! A table's columns, and the values in them.

use super::Fault;
use super::builder::Name;
use super::limits;
use super::table::Row;

/// A column, which the table may lack.
#[derive(Clone, Copy)]
pub(super) struct Column {
    title: &'static str,
    pub(super) index: Option<usize>,
}

impl Column {
    /// The column with each of these titles, if there is one.
    pub(super) fn optional<const N: usize>(
        header: &Row,
        titles: [&'static str; N],
    ) -> Result<[Self; N], Fault> {
        match titles.iter().find(|title| header.find(title).count() > 1) {
            Some(title) => Err(Fault::at(header.line, format!("the header has two `{title}` columns"))),
            None => Ok(titles.map(|title| Self { title, index: header.find(title).next() })),
        }
    }

    /// The same, with a warning for each that is absent. It may have been retitled, but older tools write fewer.
    pub(super) fn expected<const N: usize>(
        header: &Row,
        titles: [&'static str; N],
        warnings: &mut Vec<String>,
    ) -> Result<[Self; N], Fault> {
        let columns = Self::optional(header, titles)?;
        let warning = |column: &Self| {
            format!("line {}: {}, so the figures may be off", header.line, absent(column.title))
        };
        warnings.extend(columns.iter().filter(|column| column.index.is_none()).map(warning));
        Ok(columns)
    }

    pub(super) fn required(header: &Row, title: &'static str) -> Result<Self, Fault> {
        let [column] = Self::optional(header, [title])?;
        column.index.map(|_| column).ok_or_else(|| Fault::at(header.line, absent(title)))
    }

    /// Empty if the cell has no value, however memscope or a data frame has written that.
    pub(super) fn text(self, row: &Row) -> &[u8] {
        let cell = self.index.map_or(&[][..], |index| row.cell(index));
        let is_mark = |mark: &&str| cell.eq_ignore_ascii_case(mark.as_bytes());
        if ["n/a", "na", "nan", "null", "none"].iter().any(is_mark) { b"" } else { cell }
    }

    /// Whether the cell has this word, in any letter case.
    pub(super) fn is(self, row: &Row, word: &str) -> bool {
        self.text(row).eq_ignore_ascii_case(word.as_bytes())
    }

    /// Reads the cell with `parse`, unless it has no value. An error says what is wrong with the value.
    fn parse<T, E: std::fmt::Display>(
        self,
        row: &Row,
        parse: impl FnOnce(&[u8]) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        let text = self.text(row);
        let value = (!text.is_empty()).then(|| parse(text)).transpose();
        value.map_err(|cause| format!("`{}` is {}, which {cause}", self.title, quoted(text)))
    }

    pub(super) fn number(self, row: &Row) -> Result<Option<u64>, String> {
        self.parse(row, number)
    }

    pub(super) fn name(self, row: &Row) -> Result<Option<Name>, String> {
        self.parse(row, name)
    }

    /// A size that the table gives in a `unit` of so many bytes. The decimal mark is a point or a comma.
    pub(super) fn bytes(self, row: &Row, unit: u64) -> Result<Option<f64>, String> {
        self.parse(row, |text| {
            let size = String::from_utf8_lossy(text).replace(',', ".").parse().ok();
            let size = size.filter(|size: &f64| size.is_finite() && *size >= 0.0);
            let bytes = size
                .ok_or("is not a size in plain digits, with no unit or marks between thousands")?
                * unit as f64;
            // `49,125` is a whole number of bytes, and `1,452` is not.
            let may_be_thousands = matches!(text, [b'1'..=b'9', .., b',', _, _, _]) && text.len() <= 7;
            if may_be_thousands && bytes.fract() != 0.0 { Err(AMBIGUOUS) } else { Ok(bytes) }
        })
    }

    /// Decimal microseconds as nanoseconds. They have more digits than an `f64` holds.
    pub(super) fn nanoseconds(self, row: &Row) -> Result<Option<u64>, String> {
        self.parse(row, |text| {
            let (whole, fraction) = split_decimal(text);
            let digits = whole.iter().chain(fraction.iter().chain(b"000").take(3));
            let time = decimal(digits).filter(|_| fraction.iter().all(u8::is_ascii_digit));
            time.ok_or("is not a time with all its digits: bring the file as the profiler wrote it")
        })
    }

    /// The number in `NPU:3`.
    pub(super) fn npu(self, row: &Row) -> Result<Option<usize>, String> {
        self.parse(row, |text| {
            let device = text.rsplit(|&byte| byte == b':').next().and_then(|device| number(device).ok());
            device.map(|device| device as usize).ok_or("is not a device such as NPU:0")
        })
    }

    pub(super) fn missing(self) -> String {
        format!("`{}` is empty", self.title)
    }
}

pub(super) fn absent(title: &str) -> String {
    format!("the header has no `{title}` column")
}

/// The cell as it may be shown on a terminal.
pub(super) fn quoted(cell: &[u8]) -> String {
    let shown = String::from_utf8_lossy(&cell[..cell.len().min(60)]);
    format!("{shown:?}{}", if cell.len() > 60 { "…" } else { "" })
}

const AMBIGUOUS: &str = "is ambiguous, since its mark may stand for thousands or decimals: save plain digits";
const ROUNDED: &str = "may have been rounded by a spreadsheet: save the column as plain digits";

/// A whole number, in decimal or hexadecimal. Zeros may follow a decimal mark, as in a data frame's `4096.0`.
pub(super) fn number(text: &[u8]) -> Result<u64, &'static str> {
    if let [b'0', b'x' | b'X', hex @ ..] = text {
        let number = str::from_utf8(hex).ok().and_then(|hex| u64::from_str_radix(hex, 16).ok());
        return number.ok_or("is not a 64-bit hexadecimal number");
    }
    let (whole, fraction) = split_decimal(text);
    let is_whole = !whole.is_empty() && fraction.iter().all(|&digit| digit == b'0');
    match decimal(whole).filter(|_| is_whole) {
        Some(_) if whole.len() <= 3 && fraction.len() == 3 => Err(AMBIGUOUS),
        Some(number) => Ok(number),
        None if has_exponent(text) => Err(ROUNDED),
        None => Err("is not a whole number of up to 64 bits in plain digits, with no sign or separators"),
    }
}

/// An id, a stream or a set. `16`, `16.0` and `0x10` are one name; what is not a number is taken as it is.
pub(super) fn name(text: &[u8]) -> Result<Name, String> {
    match number(text) {
        Ok(number) => Ok(Name::Number(number)),
        Err(_) if text.len() > limits::NAME_BYTES => {
            Err(format!("is longer than the limit of {} bytes", limits::NAME_BYTES))
        }
        // Either could make one name of several.
        Err(_) if has_exponent(text) => Err(ROUNDED.to_owned()),
        Err(_) if matches!(text, [b'#', .., b'!' | b'#' | b'?'] | b"#N/A") => {
            Err("is a spreadsheet's error mark, not a value".to_owned())
        }
        Err(_) => Ok(Name::Text(text.into())),
    }
}

/// As in `9E+13` or `9.45E13`. With neither a sign nor a decimal mark it could be hexadecimal.
fn has_exponent(text: &[u8]) -> bool {
    let has_any = |marks: &[u8]| text.iter().any(|byte| marks.contains(byte));
    has_any(b"Ee")
        && has_any(b"+.,")
        && String::from_utf8_lossy(text).replace(',', ".").parse::<f64>().is_ok()
}

/// What stands before and after a point or a comma.
pub(super) fn split_decimal(text: &[u8]) -> (&[u8], &[u8]) {
    let mark = text.iter().position(|byte| matches!(byte, b'.' | b','));
    mark.map_or((text, b""), |mark| (&text[..mark], &text[mark + 1..]))
}

fn decimal<'a>(digits: impl IntoIterator<Item = &'a u8>) -> Option<u64> {
    let add = |sum: u64, &digit| sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into());
    digits.into_iter().try_fold(0, add)
}
