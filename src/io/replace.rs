//! Replaces a file so that, whenever the process or the machine stops, it is either the old one or the new one.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::Node;

const ENDING: &str = ".shapewise-partial";
const MAX_LINKS: usize = 40;

type Writer<'a> = &'a mut dyn FnMut(&mut BufWriter<&File>) -> io::Result<()>;

/// A dry run must not put its zeros in the place of a real checkpoint.
pub(super) fn require_values(tensor: &Node, path: &Path) -> Result<()> {
    if tensor.device().is_some_and(Device::is_dry) {
        return Err(Error::file(path, "it was not written: the tensors of a dry run have no values"));
    }
    Ok(())
}

/// Makes the folder if need be, follows a link, and keeps the old file's permissions. A read-only file is refused.
pub(crate) fn replace(path: &Path, write: Writer) -> Result<()> {
    stage(path, write)?.commit()
}

/// Fails if [`replace`] could not begin to write `path`, and leaves the file alone.
pub(crate) fn require_writable(path: &Path) -> Result<()> {
    stage(path, &mut |_| Ok(())).map(drop)
}

/// The first half of [`replace`]: writes and syncs the new file, and leaves the old one alone.
pub(super) fn stage(path: &Path, write: Writer) -> Result<Partial> {
    write_beside(path, write).map_err(Error::io("write", path))
}

fn write_beside(path: &Path, write: Writer) -> io::Result<Partial> {
    // Link by link, since the file at the end may not be there yet.
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let links = std::iter::successors(Some(std::path::absolute(path)?), follow);
    let target = links.take(MAX_LINKS).last().filter(|target| !target.is_symlink());
    let target = target.ok_or_else(|| io::Error::other("its links go in a circle"))?;
    let old = match target.metadata() {
        // Making the folder would only say that a file exists.
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Err(error),
        found => found.ok(),
    };
    let Some(folder) = target.parent().filter(|_| old.as_ref().is_none_or(fs::Metadata::is_file)) else {
        return Err(io::Error::other("it is a folder or a device, not a file"));
    };
    refuse_read_only(&target)?;
    fs::create_dir_all(folder)?;
    remove_abandoned(folder);
    let partial = Partial::create(folder, &target)?;
    if let Some(old) = old {
        // Not every file system has them.
        let _ = partial.file.set_permissions(old.permissions());
    }
    let mut buffered = BufWriter::with_capacity(1 << 16, &partial.file);
    write(&mut buffered)?;
    buffered.into_inner()?.sync_all()?;
    Ok(partial)
}

/// Makes a rename or a removal of `path` last, on the systems that can sync a folder.
pub(super) fn sync_folder_of(path: &Path) {
    if let Some(folder) = path.parent() {
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
    }
}

/// Renaming over a file or removing it needs no right to write it, so that is asked here. A file that nobody may write is
/// kept from root too.
pub(super) fn refuse_read_only(path: &Path) -> io::Result<()> {
    let Ok(metadata) = path.metadata() else { return Ok(()) };
    let is_denied = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    if metadata.permissions().readonly() || File::options().write(true).open(path).is_err_and(is_denied) {
        let problem = "it is read-only; make it writable, or save under another name";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
    }
    Ok(())
}

/// A file that is being written. It is locked for as long as its writer lives, and removed unless it has been renamed.
pub(super) struct Partial {
    path: PathBuf,
    file: File,
    /// The file that it is to replace, at the end of any links.
    pub target: PathBuf,
}

impl Partial {
    pub fn commit(self) -> Result<()> {
        self.rename(&self.target)
    }

    pub fn rename(&self, to: &Path) -> Result<()> {
        fs::rename(&self.path, to).map_err(Error::io("write", to))?;
        sync_folder_of(to);
        Ok(())
    }

    fn create(folder: &Path, target: &Path) -> io::Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        loop {
            let path =
                folder.join(format!(".{}-{}{ENDING}", std::process::id(), COUNT.fetch_add(1, Relaxed)));
            match File::create_new(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                file => {
                    let partial = Self { path, file: file?, target: target.to_owned() };
                    // Where there are no locks, `remove_abandoned` gets none either.
                    let _ = partial.file.lock();
                    // It may have been taken for abandoned just before that.
                    if partial.path.exists() {
                        return Ok(partial);
                    }
                }
            }
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Removes what killed processes left half written, which would otherwise fill the disk.
fn remove_abandoned(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().ends_with(ENDING.as_bytes())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
