//! Search by compact codes, after RaBitQ (Gao and Long, 2024).
//!
//! Every vector is rotated, and then split into a part *along* the direction of its segment's mean
//! and a part *across* it. The first is one number, and is kept. Of the second, a row keeps the sign
//! of each element. The rotation makes the error of an inner product with those signs small and
//! nearly normal, whatever the data. So each row has a *bound*, which its merit rarely passes, and
//! only rows whose bounds are good enough are scored.

mod bounds;
pub(crate) mod encode;
mod layout;
mod lookup;
mod rotation;
pub(super) mod search;
