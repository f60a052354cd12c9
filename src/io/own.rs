//! The kinds of safetensors file that are this library's own. `docs/files.md` describes them.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::{Error, Result};

/// Each has its version in the metadata, and ends in a checksum.
#[derive(Clone, Copy)]
pub(crate) struct OwnFormat {
    pub key: &'static str,
    pub newest: u64,
}

impl OwnFormat {
    pub const CHECKPOINT: Self = Self { key: "shapewise.checkpoint", newest: 2 };
    pub const NETWORK: Self = Self { key: "shapewise.network", newest: 2 };
    pub const ADAPTERS: Self = Self { key: "shapewise.adapters", newest: 2 };
    pub(super) const ALL: [Self; 3] = [Self::CHECKPOINT, Self::NETWORK, Self::ADAPTERS];

    pub(super) fn version_in(self, metadata: &BTreeMap<String, String>) -> Option<u64> {
        metadata.get(self.key)?.parse().ok()
    }

    pub(super) fn refuse_newer(metadata: &BTreeMap<String, String>, path: &Path) -> Result<()> {
        for format @ Self { newest, .. } in Self::ALL {
            if let Some(found) = format.version_in(metadata).filter(|&found| found > newest) {
                return Err(Error::newer_format(path.to_owned(), found, newest));
            }
        }
        Ok(())
    }
}
