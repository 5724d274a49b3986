//! The size of a tensor, by GraphEngine's rules.

use crate::manager::{Error, Result};

/// GraphEngine's `DataType`. Any value can be made, and is checked where it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataType(pub u32);

macro_rules! data_types {
    ($($bits:literal => $($name:ident = $value:literal),+;)*) => {
        impl DataType {
            $($(
                #[doc = concat!("`DT_", stringify!($name), "`: ", $bits, "-bit elements.")]
                pub const $name: Self = Self($value);
            )+)*

            /// The bits in one element, or `None` for a value that has no size. A string counts as its header.
            #[must_use]
            pub const fn bits(self) -> Option<u32> {
                match self {
                    $($(Self::$name)|+ => Some($bits),)*
                    _ => None,
                }
            }
        }
    };
}

data_types! {
    1 => UINT1 = 30;
    2 => INT2 = 31, UINT2 = 32;
    4 => INT4 = 29, FLOAT4_E2M1 = 40, FLOAT4_E1M2 = 41, HIFLOAT4 = 42;
    6 => FLOAT6_E3M2 = 38, FLOAT6_E2M3 = 39;
    8 => INT8 = 2, UINT8 = 4, BOOL = 12, DUAL_SUB_INT8 = 14, DUAL_SUB_UINT8 = 15, QINT8 = 18, QUINT8 = 21,
        HIFLOAT8 = 34, FLOAT8_E5M2 = 35, FLOAT8_E4M3FN = 36, FLOAT8_E8M0 = 37;
    16 => FLOAT16 = 1, INT16 = 6, UINT16 = 7, QINT16 = 19, QUINT16 = 22, BF16 = 27;
    32 => FLOAT = 0, INT32 = 3, UINT32 = 8, QINT32 = 20, COMPLEX32 = 33;
    40 => DUAL = 25;
    64 => INT64 = 9, UINT64 = 10, DOUBLE = 11, COMPLEX64 = 16, RESOURCE = 23, VARIANT = 26;
    128 => COMPLEX128 = 17, STRING = 13, STRING_REF = 24;
}

/// The name, shape and element type of a shared variable.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Any string.
    pub var_name: String,
    /// The shape. None is a scalar.
    pub dims: Vec<i64>,
    /// The type of the elements.
    pub data_type: DataType,
}

impl TensorInfo {
    /// A tensor of this name, shape and type.
    pub fn new(var_name: impl Into<String>, dims: &[i64], data_type: DataType) -> Self {
        Self { var_name: var_name.into(), dims: dims.to_vec(), data_type }
    }

    /// The bytes of the elements, with no padding.
    pub fn bytes(&self) -> Result<u64> {
        let bits = self.data_type.bits().ok_or(Error::BadTensor("its data type has no size"))?;
        let elements = match self.dims.iter().find(|&&dim| dim <= 0) {
            Some(0) => 0,
            Some(_) => return Err(Error::BadTensor("a dimension is negative")),
            None => {
                self.dims.iter().try_fold(1_i64, |product, &dim| product.checked_mul(dim)).ok_or(OVERFLOW)?
            }
        };
        within_i64((elements as u128 * u128::from(bits)).div_ceil(8))
    }

    /// The size of the variable on a chip that needs `padding` bytes after a tensor.
    pub(in crate::manager) fn padded_size(&self, padding: u64) -> Result<u64> {
        within_i64(match self.bytes()? {
            0 => 32,
            bytes => u128::from(bytes + padding).next_multiple_of(32),
        })
    }
}

const OVERFLOW: Error = Error::BadTensor("it overflows 63 bits");

fn within_i64(bytes: u128) -> Result<u64> {
    i64::try_from(bytes).map(i64::cast_unsigned).map_err(|_| OVERFLOW)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_padded_for_the_chip() {
        let size = |bytes, padding| TensorInfo::new("", &[bytes], DataType::UINT8).padded_size(padding);
        for (bytes, padded, unpadded) in
            [(0, 32, 32), (1, 64, 32), (32, 64, 32), (33, 96, 64), (4096, 4128, 4096)]
        {
            assert_eq!((size(bytes, 32), size(bytes, 0)), (Ok(padded), Ok(unpadded)));
        }
        assert_eq!(size(i64::MAX - 40, 32), Err(OVERFLOW));
    }
}
