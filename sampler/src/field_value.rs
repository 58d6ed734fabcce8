//! The value of a field that is asked for by its id.

use crate::Unknown;

/// A field's value, in the vendor's unit for it.
#[derive(Clone, Debug, PartialEq)]
pub enum FieldValue {
    /// The vendor defines it as an integer. A change of unit may have left a fraction.
    Integer(f64),
    /// The vendor defines it as a double.
    Double(f64),
    /// A name or a version.
    Text(String),
    /// For each other GPU, its index and a code.
    OfPeers(Vec<(u32, u32)>),
}

/// A field's value, or why it has none.
pub type FieldReading = Result<FieldValue, Unknown>;
