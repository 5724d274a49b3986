//! The types of a tensor's elements, and the arithmetic that kernels do on them.

use crate::args::{Outcome, refuse};
use crate::code::ACLNN_PARAM_INVALID;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Element {
    Bool,
    /// Of this many bytes. The arithmetic wraps, so the sign does not matter.
    Integer(usize),
    Float16,
    BFloat16,
    Float32,
    Float64,
}

#[derive(Clone, Copy)]
pub(crate) enum Number {
    Integer(i64),
    Float(f64),
}

impl Number {
    fn integer(self) -> i64 {
        match self {
            Self::Integer(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    fn float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}

/// Rounds to the nearest IEEE half-precision number.
fn half_bits(value: f64) -> u64 {
    let sign = u64::from(value.is_sign_negative()) << 15;
    // Numbers below the least normal one have its spacing.
    let exponent = ((value.to_bits() >> 52 & 0x7FF) as i32 - 1023).clamp(-14, 16);
    let steps = (value.abs() / f64::from(1u32 << (exponent + 14)) * f64::from(1u32 << 24)).round_ties_even();
    let magnitude = (f64::from((exponent + 14) << 10) + steps).min(f64::from(0x7C00));
    sign | if value.is_nan() { 0x7E00 } else { magnitude as u64 }
}

/// Rounds to the nearest bfloat16, which is the top half of a float32.
fn bfloat_bits(value: f32) -> u64 {
    let bits = u64::from(value.to_bits());
    if value.is_nan() { 0x7FC0 } else { (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 }
}

impl Element {
    /// From an `aclDataType`.
    pub(crate) fn from_c(data_type: i32) -> Outcome<Self> {
        Ok(match data_type {
            0 => Self::Float32,
            1 => Self::Float16,
            2 | 4 => Self::Integer(1),
            6 | 7 => Self::Integer(2),
            3 | 8 => Self::Integer(4),
            9 | 10 => Self::Integer(8),
            11 => Self::Float64,
            12 => Self::Bool,
            27 => Self::BFloat16,
            _ => return refuse(ACLNN_PARAM_INVALID, "the simulator has no such data type"),
        })
    }

    pub(crate) fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Integer(size) => size,
            Self::Float16 | Self::BFloat16 => 2,
            Self::Float32 => 4,
            Self::Float64 => 8,
        }
    }

    fn bits(self, number: Number) -> u64 {
        match self {
            Self::Bool => u64::from(number.float() != 0.0),
            Self::Integer(_) => number.integer() as u64,
            Self::Float16 => half_bits(number.float()),
            Self::BFloat16 => bfloat_bits(number.float() as f32),
            Self::Float32 => u64::from((number.float() as f32).to_bits()),
            Self::Float64 => number.float().to_bits(),
        }
    }

    /// A word whose every element is `number`.
    pub(crate) fn word_of(self, number: Number) -> u64 {
        let bytes = self.bits(number).to_le_bytes();
        u64::from_le_bytes(std::array::from_fn(|index| bytes[index % self.size()]))
    }

    pub(crate) fn can_add(self) -> bool {
        matches!(self, Self::Integer(_) | Self::Float32)
    }

    /// Adds `scale` times each element of `right` to that of `sums`. A shorter `right` repeats.
    pub(crate) fn add(self, sums: &mut [u8], right: &[u8], scale: Number) {
        let size = self.size();
        let widen = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let float = |bytes: &[u8]| f32::from_bits(widen(bytes) as u32);
        for (sum, right) in sums.chunks_exact_mut(size).zip(right.chunks_exact(size).cycle()) {
            let bits = match self {
                Self::Float32 => u64::from((float(sum) + scale.float() as f32 * float(right)).to_bits()),
                _ => widen(sum).wrapping_add(widen(right).wrapping_mul(scale.integer() as u64)),
            };
            sum.copy_from_slice(&bits.to_le_bytes()[..size]);
        }
    }
}
