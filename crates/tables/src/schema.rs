//! A table's columns.

use std::fmt;

use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::tensor::{DType, MAX_RANK, Shape};

/// The name of the first column, which has the keys.
pub const KEY: &str = "key";

pub(crate) const MAX_KEY_BYTES: usize = 4096;
const MAX_COLUMNS: usize = 256;
const MAX_COLUMN_NAME_BYTES: usize = 255;
/// The most that one row takes in one column of numbers.
const MAX_CELL_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    pub dtype: DType,
    /// Of one row's value.
    pub shape: Shape,
    /// Whether its vectors get compact codes, for approximate searches.
    pub has_index: bool,
}

impl Column {
    /// The length of its vectors, if it holds vectors.
    pub(crate) fn width(&self) -> Option<usize> {
        match self.shape[..] {
            [width] if self.dtype.holds_floats() => Some(width),
            _ => None,
        }
    }

    /// What a row takes, without a string's text.
    pub(crate) fn cell_bytes(&self) -> usize {
        self.dtype.bytes_for(self.shape.count())
    }

    /// The shape of the values of rows that are arranged in `rows`.
    pub fn shape_of(&self, rows: &[usize]) -> Result<Shape> {
        self.shape.splice(0..0, rows)
    }

    /// Names the column in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format!("column {:?}", self.name))
    }

    fn check(&self) -> Result<()> {
        if self.dtype == DType::String {
            ensure!(
                self.shape.rank() == 0,
                InvalidShape,
                "a row holds one string, so it takes no shape"
            );
        } else {
            let bytes = self.dtype.size_bytes(&self.shape)?;
            ensure!(
                bytes > 0,
                InvalidShape,
                "the shape {} has no elements",
                self.shape
            );
            ensure!(
                bytes <= MAX_CELL_BYTES && self.shape.rank() < MAX_RANK,
                LimitExceeded,
                "{self} is past the limit of {MAX_CELL_BYTES} bytes and {} axes for a row",
                MAX_RANK - 1
            );
        }
        ensure!(
            !self.has_index || self.width().is_some(),
            InvalidAttribute,
            "an index needs vectors of floats, not {self}"
        );
        Ok(())
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

/// The keys, and then the other columns.
#[derive(Clone, Debug, PartialEq)]
pub struct Schema(Vec<Column>);

impl Schema {
    pub fn new(key_dtype: DType, others: Vec<Column>) -> Result<Self> {
        ensure!(
            matches!(key_dtype, DType::I64 | DType::String),
            InvalidDtype,
            "a table's keys are i64 or string, not {key_dtype}"
        );
        ensure!(
            others.len() <= MAX_COLUMNS,
            LimitExceeded,
            "{} columns are past the limit of {MAX_COLUMNS}",
            others.len()
        );
        let mut columns = vec![Column {
            name: KEY.into(),
            dtype: key_dtype,
            shape: Shape::default(),
            has_index: false,
        }];
        for column in others {
            let name = &column.name;
            ensure!(
                (1..=MAX_COLUMN_NAME_BYTES).contains(&name.len()),
                InvalidName,
                "a column's name has 1 to {MAX_COLUMN_NAME_BYTES} bytes, not {}",
                name.len()
            );
            ensure!(
                name != KEY,
                InvalidName,
                "the column {KEY:?} holds the table's keys, and is not declared with the others"
            );
            ensure!(
                columns.iter().all(|earlier| earlier.name != *name),
                InvalidName,
                "the column {name:?} is given twice"
            );
            column.check().map_err(|error| column.blame(error))?;
            columns.push(column);
        }
        Ok(Self(columns))
    }

    /// The keys come first.
    pub fn columns(&self) -> &[Column] {
        &self.0
    }

    pub fn key(&self) -> &Column {
        &self.0[0]
    }

    /// The index of the column with this name.
    pub fn find(&self, name: &str) -> Result<usize> {
        let found = self.0.iter().position(|column| column.name == name);
        found.ok_or_else(|| {
            let names: Vec<_> = self.0.iter().map(|column| &column.name).collect();
            error!(
                InvalidAttribute,
                "the table has no column {name:?}, only {names:?}"
            )
        })
    }

    /// Roughly the memory that it holds.
    pub fn size_bytes(&self) -> usize {
        let of_column = |column: &Column| size_of::<Column>() + column.name.len();
        self.0.iter().map(of_column).sum()
    }
}
