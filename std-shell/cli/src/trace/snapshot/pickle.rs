//! Reads a pickle of plain data (protocols 2 to 5). It has no way to import or call anything.
//!
//! Values live in one table and refer to each other by index, so sharing costs nothing and nothing recurses.

use std::cell::Cell;
use std::io::{self, BufRead, Read};

use couloir::format_size;

use crate::trace::limits;

/// A value's index in its [`Pickle`].
pub(super) type Id = u32;

/// Longer texts keep only their start: none that we read is that long, and nothing needs to hold them.
const TEXT_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
enum Value {
    Number(u64),
    Negative(u64),
    Text {
        start: u32,
        length: u32,
    },
    /// A list, tuple or set, by its index in `containers`.
    List(u32),
    /// Its container holds keys and values in turn.
    Dict(u32),
    True,
    /// None, False, a float, or an integer past 64 bits.
    Other,
}

#[derive(Default)]
pub(super) struct Pickle {
    values: Vec<Value>,
    containers: Vec<Vec<Id>>,
    texts: Vec<u8>,
    pub(super) root: Id,
    /// How many more items may be looked at. Sharing lets a small file stand for a vast structure.
    allowance: Cell<u64>,
}

impl Pickle {
    pub(super) fn read(source: impl BufRead) -> Result<Self, String> {
        let source = source.take(limits::PICKLE_BYTES);
        let mut parser =
            Parser { source, pickle: Self::default(), stack: vec![], marks: vec![], memo: vec![] };
        let outcome = parser.run();
        let left = parser.source.limit();
        match outcome {
            Ok(()) => parser.pickle.check_nesting().map(|()| parser.pickle),
            Err(_) if left == 0 => Err(too_large()),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(format!("the pickle is cut short after {} bytes", limits::PICKLE_BYTES - left))
            }
            Err(error) => Err(format!("byte {}: {error}", limits::PICKLE_BYTES - left)),
        }
    }

    /// A list's items; none if it is not a list.
    pub(super) fn list(&self, id: Option<Id>) -> &[Id] {
        match id.map(|id| self.values[id as usize]) {
            Some(Value::List(container)) => self.visit(container),
            _ => &[],
        }
    }

    /// The values under these keys of a dict; none if it is not a dict.
    pub(super) fn fields<const N: usize>(&self, id: Id, keys: [&str; N]) -> [Option<Id>; N] {
        let mut fields = [None; N];
        if let Value::Dict(container) = self.values[id as usize] {
            for &[key, value] in self.visit(container).as_chunks().0 {
                let key = self.text(Some(key));
                if let Some(index) = keys.iter().position(|wanted| Some(wanted.as_bytes()) == key) {
                    fields[index] = Some(value);
                }
            }
        }
        fields
    }

    pub(super) fn text(&self, id: Option<Id>) -> Option<&[u8]> {
        let Value::Text { start, length } = self.values[id? as usize] else { return None };
        Some(&self.texts[start as usize..][..length as usize])
    }

    pub(super) fn number(&self, id: Option<Id>) -> Option<u64> {
        let Value::Number(number) = self.values[id? as usize] else { return None };
        Some(number)
    }

    pub(super) fn is_true(&self, id: Option<Id>) -> bool {
        id.is_some_and(|id| matches!(self.values[id as usize], Value::True))
    }

    /// An integer as its 64 bits, for handles that were written as signed.
    pub(super) fn bits(&self, id: Option<Id>) -> Option<u64> {
        let (Value::Number(bits) | Value::Negative(bits)) = self.values[id? as usize] else { return None };
        Some(bits)
    }

    /// Whether containers have begun to look empty because too many of their items were looked at.
    pub(super) fn is_exhausted(&self) -> bool {
        self.allowance.get() == 0
    }

    fn visit(&self, container: u32) -> &[Id] {
        let items = &self.containers[container as usize];
        self.allowance.set(self.allowance.get().saturating_sub(items.len() as u64));
        if self.is_exhausted() { &[] } else { items }
    }

    fn container(&self, id: Id) -> Option<usize> {
        let (Value::List(container) | Value::Dict(container)) = self.values[id as usize] else { return None };
        Some(container as usize)
    }

    /// Refuses cycles and deep nesting, in one visit to each container.
    fn check_nesting(&self) -> Result<(), String> {
        const UNSEEN: u8 = 0;
        const OPEN: u8 = u8::MAX;
        let items: usize = self.containers.iter().map(Vec::len).sum();
        self.allowance.set(16 * items as u64 + (1 << 24));
        let mut heights = vec![UNSEEN; self.containers.len()];
        let root = [self.root];
        // Each level: its container, the items left in it, and the height of its tallest item so far.
        let mut path = vec![(None, root.as_slice(), 0)];
        while let Some((container, rest, tallest)) = path.last_mut() {
            let Some(&item) = rest.first() else {
                if let Some(container) = *container {
                    heights[container] = *tallest + 1;
                }
                path.pop();
                continue;
            };
            match self.container(item).map(|inner| (inner, heights[inner])) {
                Some((_, OPEN)) => {
                    return Err("the pickle refers to itself, which no snapshot does".to_owned());
                }
                Some((inner, UNSEEN)) => {
                    heights[inner] = OPEN;
                    path.push((Some(inner), &self.containers[inner], 0));
                }
                seen => {
                    *tallest = seen.map_or(0, |(_, height)| height).max(*tallest);
                    *rest = &rest[1..];
                }
            }
            let tallest = path.last().map_or(0, |level| level.2);
            if path.len() - 1 + usize::from(tallest) > limits::PICKLE_DEPTH.into() {
                return Err(too_deep());
            }
        }
        Ok(())
    }
}

fn too_large() -> String {
    format!("the pickle is larger than the limit of {}", format_size(limits::PICKLE_BYTES))
}

fn too_deep() -> String {
    format!("the pickle nests deeper than the limit of {}", limits::PICKLE_DEPTH)
}

fn damaged() -> io::Error {
    io::Error::other("the pickle is damaged")
}

struct Parser<R> {
    source: io::Take<R>,
    pickle: Pickle,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Vec<Id>,
}

impl<R: BufRead> Parser<R> {
    fn run(&mut self) -> io::Result<()> {
        loop {
            let opcode = self.unsigned::<1>()? as u8;
            match opcode {
                b'.' => return self.top().map(|root| self.pickle.root = root),
                0x80 if self.unsigned::<1>()? > 5 => return Err(io::Error::other("unknown pickle protocol")),
                0x80 => {}
                0x95 => _ = self.unsigned::<8>()?,
                b'(' if self.marks.len() >= limits::PICKLE_DEPTH.into() => {
                    return Err(io::Error::other(too_deep()));
                }
                b'(' => self.marks.push(self.stack.len()),
                b'0' => _ = self.stack.pop(),
                b'1' => self.mark().map(|start| self.stack.truncate(start))?,
                b'2' => self.top().and_then(|id| self.push(id))?,
                b'h' => self.unsigned::<1>().and_then(|key| self.recall(key))?,
                b'j' => self.unsigned::<4>().and_then(|key| self.recall(key))?,
                b'q' => self.unsigned::<1>().and_then(|key| self.remember(key))?,
                b'r' => self.unsigned::<4>().and_then(|key| self.remember(key))?,
                0x94 => self.remember(self.memo.len() as u64)?,
                b'a' => self.last(1).and_then(|start| self.extend(start, false))?,
                b's' => self.last(2).and_then(|start| self.extend(start, true))?,
                b'e' | 0x90 | b'u' => self.mark().and_then(|start| self.extend(start, opcode == b'u'))?,
                _ => {
                    let value = self.value(opcode)?;
                    if self.pickle.values.len() == limits::PICKLE_VALUES {
                        let limit = limits::PICKLE_VALUES;
                        return Err(io::Error::other(format!(
                            "the pickle passes the limit of {limit} values"
                        )));
                    }
                    self.push(self.pickle.values.len() as Id)?;
                    self.pickle.values.push(value);
                }
            }
        }
    }

    /// Reads the value that an opcode makes.
    fn value(&mut self, opcode: u8) -> io::Result<Value> {
        match opcode {
            0x88 => Ok(Value::True),
            b'N' | 0x89 => Ok(Value::Other),
            b'G' => self.unsigned::<8>().map(|_| Value::Other),
            b'K' => self.unsigned::<1>().map(Value::Number),
            b'M' => self.unsigned::<2>().map(Value::Number),
            b'J' => self.integer(4),
            0x8a => self.unsigned::<1>().and_then(|length| self.integer(length)),
            0x8b => self.unsigned::<4>().and_then(|length| self.integer(length)),
            0x8c | b'U' | b'C' => self.unsigned::<1>().and_then(|length| self.text(length)),
            b'X' | b'T' | b'B' => self.unsigned::<4>().and_then(|length| self.text(length)),
            0x8d | 0x8e | 0x96 => self.unsigned::<8>().and_then(|length| self.text(length)),
            b']' | b')' | 0x8f => Ok(Value::List(self.gather(self.stack.len()))),
            b'}' => Ok(Value::Dict(self.gather(self.stack.len()))),
            0x85..=0x87 => self.last(usize::from(opcode - 0x84)).map(|start| Value::List(self.gather(start))),
            b't' | b'l' | 0x91 => self.mark().map(|start| Value::List(self.gather(start))),
            b'd' => self.mark().map(|start| Value::Dict(self.gather(start))),
            b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                Err(io::Error::other(
                    "the pickle refers to Python code, but a memory snapshot is plain data; nothing in it was run",
                ))
            }
            _ => Err(io::Error::other(format!("the pickle is damaged: unknown opcode {opcode:#04x}"))),
        }
    }

    fn unsigned<const N: usize>(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.source.read_exact(&mut bytes[..N])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn integer(&mut self, length: u64) -> io::Result<Value> {
        let mut bytes = [0; 16];
        let Some(digits) = usize::try_from(length).ok().and_then(|length| bytes.get_mut(..length)) else {
            return self.skip(length).map(|()| Value::Other);
        };
        self.source.read_exact(digits)?;
        if digits.last().is_some_and(|&high| high >= 0x80) {
            bytes[length as usize..].fill(0xff);
        }
        let integer = i128::from_le_bytes(bytes);
        let negative =
            || i64::try_from(integer).map_or(Value::Other, |negative| Value::Negative(negative as u64));
        Ok(u64::try_from(integer).map_or_else(|_| negative(), Value::Number))
    }

    fn text(&mut self, length: u64) -> io::Result<Value> {
        let (start, kept) = (self.pickle.texts.len(), length.min(TEXT_BYTES));
        self.pickle.texts.resize(start + kept as usize, 0);
        self.source.read_exact(&mut self.pickle.texts[start..])?;
        self.skip(length - kept)?;
        Ok(Value::Text { start: start as u32, length: kept as u32 })
    }

    fn skip(&mut self, length: u64) -> io::Result<()> {
        if length > self.source.limit() {
            return Err(io::Error::other(too_large()));
        }
        if length > 0 && io::copy(&mut (&mut self.source).take(length), &mut io::sink())? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }

    fn push(&mut self, id: Id) -> io::Result<()> {
        if self.stack.len() == limits::PICKLE_STACK {
            let limit = limits::PICKLE_STACK;
            return Err(io::Error::other(format!(
                "the pickle passes the limit of {limit} nested or loose values"
            )));
        }
        self.stack.push(id);
        Ok(())
    }

    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().ok_or_else(damaged)
    }

    /// Where the last `count` values begin on the stack.
    fn last(&self, count: usize) -> io::Result<usize> {
        self.stack.len().checked_sub(count).ok_or_else(damaged)
    }

    /// Where the values after the latest mark begin on the stack.
    fn mark(&mut self) -> io::Result<usize> {
        self.marks.pop().filter(|&start| start <= self.stack.len()).ok_or_else(damaged)
    }

    fn recall(&mut self, key: u64) -> io::Result<()> {
        self.push(*self.memo.get(key as usize).ok_or_else(damaged)?)
    }

    /// Picklers number their memo from 0 or 1 with no gaps, and remember a value once.
    fn remember(&mut self, key: u64) -> io::Result<()> {
        let (id, key) = (self.top()?, key as usize);
        if key > self.memo.len() + 1 || key > self.pickle.values.len() {
            return Err(damaged());
        }
        self.memo.resize(self.memo.len().max(key + 1), id);
        self.memo[key] = id;
        Ok(())
    }

    /// Moves the stack from `start` into a new container.
    fn gather(&mut self, start: usize) -> u32 {
        self.pickle.containers.push(self.stack.drain(start..).collect());
        self.pickle.containers.len() as u32 - 1
    }

    /// Moves the stack from `start` into the container just below.
    fn extend(&mut self, start: usize, pairs: bool) -> io::Result<()> {
        let target = self.stack[..start].last().map(|&id| self.pickle.values[id as usize]);
        let container = match target {
            Some(Value::List(container)) if !pairs => container,
            Some(Value::Dict(container)) if pairs && (self.stack.len() - start).is_multiple_of(2) => {
                container
            }
            _ => return Err(damaged()),
        };
        self.pickle.containers[container as usize].extend(self.stack.drain(start..));
        Ok(())
    }
}
