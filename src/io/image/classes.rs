//! Lists the pictures in a folder that has a folder for each class.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

const READABLE: [&str; 8] = ["bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "png", "webp"];
/// Skipping these would lose examples in silence.
const UNREADABLE: [&str; 10] = ["avif", "heic", "heif", "jp2", "jxl", "pbm", "pgm", "ppm", "tif", "tiff"];
/// What zip archives from macOS, Python, Windows and Synology's disks leave among a user's folders.
const LEFT_BY_TOOLS: [&str; 4] = ["__MACOSX", "__pycache__", "$RECYCLE.BIN", "@eaDir"];

/// The name and the pictures of each class, all sorted.
pub(crate) fn list_classes(root: &Path) -> Result<Vec<(String, Vec<PathBuf>)>> {
    let mut classes = Vec::new();
    for folder in Listing::of(root)?.folders {
        let mut pictures = Vec::new();
        find_pictures(&folder, &mut vec![canonical(root)?], &mut pictures)?;
        if pictures.is_empty() {
            return Err(Error::file(
                &folder,
                "it is the folder of a class, but has no JPEG, PNG, WebP, GIF or BMP file",
            ));
        }
        classes.push((folder.file_name().unwrap_or_default().to_string_lossy().into_owned(), pictures));
    }
    if classes.is_empty() {
        return Err(Error::file(
            root,
            "it has no folders; it needs one for each class, with the pictures in it",
        ));
    }
    Ok(classes)
}

/// `around` has the folders that lead to this one, to tell a link that goes in a circle.
fn find_pictures(folder: &Path, around: &mut Vec<PathBuf>, pictures: &mut Vec<PathBuf>) -> Result<()> {
    let target = canonical(folder)?;
    if around.contains(&target) {
        return Err(Error::file(folder, "it is a link to a folder that contains it"));
    }
    let Listing { files, folders } = Listing::of(folder)?;
    for file in files {
        let extension = file.extension().unwrap_or_default();
        let is_among = |known: &[&str]| known.iter().any(|known| extension.eq_ignore_ascii_case(known));
        if is_among(&READABLE) {
            pictures.push(file);
        } else if is_among(&UNREADABLE) {
            return Err(Error::file(
                &file,
                "pictures of its format cannot be read; convert it to PNG or JPEG",
            ));
        }
    }
    around.push(target);
    for inner in &folders {
        find_pictures(inner, around, pictures)?;
    }
    around.pop();
    Ok(())
}

fn canonical(folder: &Path) -> Result<PathBuf> {
    folder.canonicalize().map_err(Error::io("read", folder))
}

/// What a folder has that is not hidden, sorted. Links are followed.
#[derive(Default)]
struct Listing {
    files: Vec<PathBuf>,
    folders: Vec<PathBuf>,
}

impl Listing {
    fn of(folder: &Path) -> Result<Self> {
        let unreadable = Error::io("read", folder);
        let mut listing = Self::default();
        for entry in fs::read_dir(folder).map_err(&unreadable)? {
            let entry = entry.map_err(&unreadable)?;
            let (name, path) = (entry.file_name(), entry.path());
            if name.as_encoded_bytes().starts_with(b".") || LEFT_BY_TOOLS.iter().any(|tool| name == *tool) {
                continue;
            }
            let mut kind = entry.file_type().map_err(Error::io("read", &path))?;
            if kind.is_symlink() {
                kind = path.metadata().map_err(Error::io("follow the link", &path))?.file_type();
            }
            if kind.is_dir() {
                listing.folders.push(path);
            } else if kind.is_file() {
                listing.files.push(path);
            }
        }
        for paths in [&mut listing.files, &mut listing.folders] {
            paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        }
        Ok(listing)
    }
}
