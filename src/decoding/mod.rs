//! The token loop: caches in pages, batches of sequences, and sampling, for any model that decodes.
