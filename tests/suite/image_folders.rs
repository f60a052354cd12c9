//! A folder of pictures. The fixtures are from `tests/fixtures/make_data.py`.

use std::fs;
use std::path::{Path, PathBuf};

use shapewise::prelude::*;

use crate::common::*;

type Squares = ImageFolder<shape![Batch, 3, 6, 6]>;

fn fixture(name: &str) -> PathBuf {
    fixture_file("../data").join(name)
}

/// Puts a picture at each of these paths.
fn with_pictures(root: &Path, names: &[&str]) {
    for name in names {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        fs::copy(fixture("pictures/Zebra/10.png"), root.join(name)).unwrap();
    }
}

fn assert_reads<S: Shape>(name: &str, data: impl Dataset<Batch = (Tensor<S>, Tensor<shape![Batch], u32>)>) {
    let file = TensorFile::open(fixture("pictures.safetensors")).unwrap();
    let (images, labels) = Batches::new(data, 100).unwrap().epoch(0).next().unwrap().unwrap();
    let expected: Tensor<S> = file.get(name).unwrap();
    assert_eq!(values(&images), values(&(expected / 255.0)), "{name}");
    assert_eq!(values(&labels), values(&file.get::<Any, u32>("labels").unwrap()));
}

#[test]
fn pictures_of_any_size_and_kind_are_read_as_torchvision_reads_them() -> Result<()> {
    let root = fixture("pictures");
    assert_eq!(Squares::open(&root)?.classes(), ["Zebra", "cat", "dog"]);
    assert_reads("covering", Squares::open(&root)?);
    assert_reads("grey", ImageFolder::<shape![Batch, 1, 6, 6]>::open(&root)?);
    dim!(Height, Width);
    let sized =
        ImageFolder::<shape![Batch, 3, Height, Width]>::open_sized(&root, Height::size(4), Width::size(7))?;
    assert_reads("stretched", sized.stretched());
    Ok(())
}

#[test]
fn what_systems_and_people_leave_in_folders_is_skipped() -> Result<()> {
    let root = folder("untidy_pictures");
    with_pictures(&root, &["b/1.png", "b/2.JPEG", "a/1.png", "cover.png", "a/._1.png", "a/.thumbs/1.png"]);
    with_pictures(&root, &[".ipynb_checkpoints/1.png", "__MACOSX/a/1.png", "a/Thumbs.db", "b/notes.txt"]);
    let data = Squares::open(&root)?;
    assert_eq!(data.classes(), ["a", "b"]);
    assert_eq!(
        data.files(),
        [("a/1.png", 0), ("b/1.png", 1), ("b/2.JPEG", 1)].map(|(name, label)| (root.join(name), label))
    );
    let (_, labels) = data.clone().with_classes(&["b", "new", "a"])?.batch(&[2, 0], &mut Rng::new(0))?;
    assert_eq!(labels.to_vec()?, [0, 2]);
    assert_contains(
        &error_message(data.with_classes(&["a"])),
        &["untidy_pictures", "b", "none of the classes"],
    );
    Ok(())
}

#[test]
fn a_split_takes_its_share_of_each_class_by_the_seed() -> Result<()> {
    let data = Squares::open(fixture("pictures"))?;
    let held_out = |seed| data.clone().split(0.3, seed).unwrap().1.files().to_vec();
    let (training, validation) = data.clone().split(0.3, 0)?;
    assert_eq!(validation.files().iter().map(|(_, label)| *label).collect::<Vec<_>>(), [0, 1, 2]);
    let rest: Vec<_> =
        data.files().iter().filter(|file| !validation.files().contains(file)).cloned().collect();
    assert_eq!(training.files(), rest);
    assert!(held_out(0) == validation.files() && (1..5).any(|seed| held_out(seed) != held_out(0)));
    assert_contains(&error_message(data.split(0.01, 0)), &["each part a picture"]);
    Ok(())
}

#[test]
fn errors_name_the_file_or_the_folder() -> Result<()> {
    let root = folder("bad_pictures");
    assert_contains(&error_message(Squares::open(root.join("absent"))), &["absent"]);
    assert_contains(&error_message(Squares::open(&root)), &["bad_pictures", "one for each class"]);
    fs::create_dir(root.join("owl"))?;
    assert_contains(&error_message(Squares::open(&root)), &["owl", "no JPEG"]);

    with_pictures(&root, &["owl/1.png"]);
    fs::write(root.join("owl/2 cut.png"), &fs::read(root.join("owl/1.png"))?[..80])?;
    fs::write(root.join("owl/3 page.jpg"), "<html>Not found</html>")?;
    fs::write(root.join("owl/4 empty.jpg"), "")?;
    let batches = Batches::new(Squares::open(&root)?, 1)?.prefetched(2);
    let mut epoch = batches.epoch(0);
    epoch.next().unwrap()?;
    for name in ["2 cut.png", "3 page.jpg", "4 empty.jpg"] {
        assert_contains(&error_message(epoch.next().unwrap()), &[name, "cannot be read as an image"]);
    }

    fs::write(root.join("owl/scan.tiff"), "")?;
    assert_contains(&error_message(Squares::open(&root)), &["scan.tiff", "convert it"]);
    Ok(())
}

#[test]
#[cfg(unix)]
fn links_are_followed_unless_they_go_in_a_circle() -> Result<()> {
    use std::os::unix::fs::symlink;
    let root = folder("linked_pictures");
    symlink(fixture("pictures/cat"), root.join("cat"))?;
    fs::create_dir(root.join("dog"))?;
    symlink(fixture("pictures/dog/small.webp"), root.join("dog/small.webp"))?;
    assert_eq!(Squares::open(&root)?.count()?, 4);
    symlink(&root, root.join("dog/back"))?;
    assert_contains(&error_message(Squares::open(&root)), &["back", "contains it"]);
    Ok(())
}
