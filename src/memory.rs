//! Allocations on the host that give an error, and do not abort, when memory runs out.

#[cfg(feature = "pretrained")]
pub(crate) use crate::backend::check_room;
pub(crate) use crate::backend::{try_collect, try_with_capacity, try_zeros};
