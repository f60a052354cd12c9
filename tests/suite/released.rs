//! What the release stored opens, and gives the same outputs.
