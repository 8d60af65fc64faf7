//! Makes the inputs that are lists of strings.

use bytes::Bytes;

use crate::proto::{Dtype, TensorData};

impl TensorData {
    /// A list of texts.
    pub fn from_texts(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let string_values: Vec<_> = texts.into_iter().map(Into::into).collect();
        let list = Self::string_list(string_values.len());
        Self {
            string_values,
            ..list
        }
    }

    /// A list of byte strings, such as the contents of picture files.
    pub fn from_byte_strings(strings: impl IntoIterator<Item = impl Into<Bytes>>) -> Self {
        let bytes_values: Vec<_> = strings.into_iter().map(Into::into).collect();
        let list = Self::string_list(bytes_values.len());
        Self {
            bytes_values,
            ..list
        }
    }

    fn string_list(len: usize) -> Self {
        Self {
            dtype: Dtype::String.into(),
            shape: vec![len as i64],
            ..Self::default()
        }
    }
}
