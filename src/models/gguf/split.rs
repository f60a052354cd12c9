//! A model in several files, as `llama-gguf-split` writes it. The first has the metadata, and each has some of the tensors.

use super::Gguf;
use crate::error::Result;
use crate::io::InputFile;
use crate::io::limits::check_tensors;

const PARTS: &str = "split.count";
/// From 0 on, while a file's name counts from 1.
const NUMBER: &str = "split.no";
const TENSORS: &str = "split.tensors.count";

impl Gguf {
    /// The files that the model is in.
    pub fn parts(&self) -> Result<usize> {
        Ok(self.get(PARTS)?.unwrap_or(1).max(1))
    }

    /// The whole model that this file is, or is any part of. `sibling` finds a file in the same folder.
    pub(super) fn joined(self, sibling: impl Fn(&str) -> Result<Option<InputFile>>) -> Result<Self> {
        let Some(parts @ 2..) = self.get::<u16>(PARTS)? else { return Ok(self) };
        let ending = |number: u16| format!("-{:05}-of-{parts:05}.gguf", u32::from(number) + 1);
        let own_number = self.get(NUMBER)?.unwrap_or(0);
        let own_name = self.file.path().file_name().unwrap_or_default().to_string_lossy();
        let Some(stem) = own_name.strip_suffix(&ending(own_number)) else {
            return Err(self.error(format!(
                "it is one of {parts} parts of a model, and its name must end in `{}` for the others to be found",
                ending(own_number)
            )));
        };
        let tensors: Option<usize> = self.get(TENSORS)?;
        let open = |number: u16| {
            let name = format!("{stem}{}", ending(number));
            let file = sibling(&name)?.ok_or_else(|| self.error(format!("its part {name} is missing")))?;
            let part = Self::read(&file)?;
            if (part.get(NUMBER)?, part.get(PARTS)?, part.get(TENSORS)?)
                != (Some(number), Some(parts), tensors)
            {
                return Err(part.error(format!("it is not part {} of the model in {own_name}", number + 1)));
            }
            Ok(part)
        };

        let first = open(0)?;
        let mut entries = first.file.entries().to_vec();
        for number in 1..parts {
            entries.extend_from_slice(open(number)?.file.entries());
            check_tensors(entries.len()).map_err(|problem| self.error(problem))?;
        }
        if let Some(tensors) = tensors.filter(|&tensors| tensors != entries.len()) {
            return Err(self.error(format!(
                "its parts do not belong together: they hold {} tensors, and the model has {tensors}",
                entries.len()
            )));
        }
        Ok(Self { file: first.file.with_entries(entries)?, metadata: first.metadata })
    }
}
