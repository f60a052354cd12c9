//! Allocations on the host that give an error, and do not abort, when memory runs out.

pub(crate) use shapewise_backend::memory::*;
