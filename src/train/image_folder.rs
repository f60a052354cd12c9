//! Pictures in a folder for each class.

use std::fmt;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use super::Dataset;
use super::batches::{check_examples, moved_to};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::io::image::{Axis, Filter, covering, list_classes, resample, upright};
use crate::ir::count;
use crate::memory::try_with_capacity;
use crate::shape::{Dim, Shape, Size, check};
use crate::{Rng, Tensor, shape};

/// The pictures under a folder that has a folder for each class, in batches of the shape `S` with their labels. torchvision's
/// `ImageFolder`.
///
/// `S` is `[Batch, channels, height, width]`, with 3 channels for colour or 1 for grey. Each picture is turned upright, resized until
/// it just covers that height and width, and cropped around its centre. Its values are from 0 to 1, and its transparency is dropped.
///
/// ```no_run
/// # use shapewise::prelude::*;
/// dim!(Batch);
/// let pictures = ImageFolder::<shape![Batch, 3, 32, 32]>::open("cifar/train")?;
/// println!("{:?}", pictures.classes());
/// let batches = Batches::new(pictures, 64)?.shuffled(0).prefetched(4);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct ImageFolder<S> {
    pictures: Pictures,
    marker: PhantomData<fn() -> S>,
}

impl<B: Dim, C: Dim, H: Dim, W: Dim> ImageFolder<shape![B, C, H, W]> {
    /// Lists the JPEG, PNG, WebP, GIF and BMP files at any depth in each class's folder. Hidden and other files are skipped. A
    /// picture is read only for its batch, which is an error that names the file if it is damaged.
    ///
    /// # Errors
    /// If a folder cannot be listed, there is no class, a class has no picture, or a picture has another format, such as TIFF.
    pub fn open(root: impl AsRef<Path>) -> Result<Self> {
        const {
            check::require([
                holds_pictures(B::SIZE, C::SIZE),
                check::all_constant("open", <shape![H, W]>::AXES),
            ])
        };
        Self::of(root.as_ref(), [Size::<H>::constant().get(), Size::<W>::constant().get()])
    }

    /// [`open`](Self::open) for a run-time height and width.
    ///
    /// # Errors
    /// As for `open`, or if a size is 0.
    pub fn open_sized(root: impl AsRef<Path>, height: Size<H>, width: Size<W>) -> Result<Self> {
        const { check::require([holds_pictures(B::SIZE, C::SIZE)]) };
        Self::of(root.as_ref(), [height.get(), width.get()])
    }

    fn of(root: &Path, size: [usize; 2]) -> Result<Self> {
        for side in size {
            let is_valid = (1..=u16::MAX.into()).contains(&side);
            Error::check_setting("the side of an image", side as f64, is_valid, "from 1 to 65535")?;
        }
        let root = root.to_owned();
        let (mut classes, mut files) = (Vec::new(), Vec::new());
        for (label, (class, paths)) in (0..).zip(list_classes(&root)?) {
            classes.push(class);
            files.extend(paths.into_iter().map(|path| (path, label)));
        }
        let pictures =
            Pictures { root, classes, files, size, is_grey: C::SIZE == Some(1), is_stretched: false };
        Ok(Self { pictures, marker: PhantomData })
    }
}

const fn holds_pictures(first_axis: Option<usize>, channels: Option<usize>) -> check::Verdict {
    let text = "an `ImageFolder` needs a shape `[Batch, 1 or 3, height, width]`, with a run-time dim first";
    check::unless(first_axis.is_none() && matches!(channels, Some(1 | 3)), text, &[])
}

impl<S> ImageFolder<S> {
    /// Resizes each picture to the height and the width whatever its proportions, and so crops nothing.
    #[must_use]
    pub fn stretched(mut self) -> Self {
        self.pictures.is_stretched = true;
        self
    }

    /// Labels the pictures by their places in `classes`: for validation data that lacks some classes of the training data.
    ///
    /// # Errors
    /// If it has pictures of a class that is not among them.
    pub fn with_classes(mut self, classes: &[impl AsRef<str>]) -> Result<Self> {
        let Pictures { root, classes: own, files, .. } = &mut self.pictures;
        let labels: Vec<_> =
            own.iter().map(|own| classes.iter().position(|class| class.as_ref() == own)).collect();
        for (_, label) in files {
            let unknown =
                || Error::file(&root.join(&own[*label as usize]), "it is none of the classes given");
            *label = labels[*label as usize].ok_or_else(unknown)? as u32;
        }
        *own = classes.iter().map(|class| class.as_ref().to_owned()).collect();
        Ok(self)
    }

    /// The pictures for training, and this share of each class for validation, chosen by the seed.
    ///
    /// # Errors
    /// If the share is not between 0 and 1, or leaves a part empty.
    pub fn split(mut self, validation: f64, seed: u64) -> Result<(Self, Self)> {
        const NAME: &str = "the share for validation";
        Error::check_setting(NAME, validation, validation > 0.0 && validation < 1.0, "between 0 and 1")?;
        let files = std::mem::take(&mut self.pictures.files);
        let mut held_out = Self { pictures: self.pictures.clone(), marker: PhantomData };
        let mut rng = Rng::new(seed);
        for class in files.chunk_by(|(_, a), (_, b)| a == b) {
            let mut wanted = (class.len() as f64 * validation).round() as usize;
            for (seen, file) in class.iter().enumerate() {
                if rng.below(class.len() - seen) < wanted {
                    wanted -= 1;
                    held_out.pictures.files.push(file.clone());
                } else {
                    self.pictures.files.push(file.clone());
                }
            }
        }
        let are_filled = !self.files().is_empty() && !held_out.files().is_empty();
        Error::check_setting(NAME, validation, are_filled, "one that leaves each part a picture")?;
        Ok((self, held_out))
    }

    /// The names of the classes' folders, sorted. A label is a position in this list.
    pub fn classes(&self) -> &[String] {
        &self.pictures.classes
    }

    /// The path and the label of each example.
    pub fn files(&self) -> &[(PathBuf, u32)] {
        &self.pictures.files
    }
}

impl<B: Dim, C: Dim, H: Dim, W: Dim> Dataset for ImageFolder<shape![B, C, H, W]> {
    type Batch = (Tensor<shape![B, C, H, W]>, Tensor<shape![B], u32>);

    fn count(&self) -> Result<usize> {
        Ok(self.files().len())
    }

    fn batch(&self, examples: &[usize], _: &mut Rng) -> Result<Self::Batch> {
        let sizes = self.pictures.sizes(examples.len());
        let pixels = Tensor::<shape![B, C, H, W], u8>::from_vec(self.pictures.read(examples)?, sizes)?;
        let labels = examples.iter().map(|&example| self.files()[example].1).collect();
        let images = pixels.cast::<f32>() / 255.0;
        Ok((images, Tensor::from_vec(labels, [examples.len()])?))
    }

    fn batch_to_device(&self, batch: Self::Batch, device: Device) -> Result<Self::Batch> {
        moved_to(&batch, device)
    }
}

impl<S> fmt::Debug for ImageFolder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ImageFolder of {} pictures in {} classes", self.files().len(), self.classes().len())
    }
}

/// An [`ImageFolder`] without its types.
#[derive(Clone)]
struct Pictures {
    root: PathBuf,
    classes: Vec<String>,
    /// Those of one class are neighbours.
    files: Vec<(PathBuf, u32)>,
    /// The height and the width.
    size: [usize; 2],
    is_grey: bool,
    is_stretched: bool,
}

impl Pictures {
    /// Of a batch of so many.
    fn sizes(&self, pictures: usize) -> [usize; 4] {
        [pictures, if self.is_grey { 1 } else { 3 }, self.size[0], self.size[1]]
    }

    fn read(&self, examples: &[usize]) -> Result<Vec<u8>> {
        check_examples(examples, self.files.len())?;
        let mut pixels = try_with_capacity(count(&self.sizes(examples.len())))?;
        for &example in examples {
            let colours = self.colours(&self.files[example].0)?;
            let (colours, _) = colours.as_chunks();
            if self.is_grey {
                pixels.extend(colours.iter().map(|&pixel| luma(pixel)));
            } else {
                // Channel by channel, since flips and crops are slow along rows of three.
                for channel in 0..3 {
                    pixels.extend(colours.iter().map(|pixel| pixel[channel]));
                }
            }
        }
        Ok(pixels)
    }

    /// `[height, width, 3]`
    fn colours(&self, path: &Path) -> Result<Vec<u8>> {
        let picture = upright(path)?;
        let source = [picture.height() as usize, picture.width() as usize];
        if source == self.size {
            return Ok(picture.into_rgb8().into_raw());
        }
        let size = self.size.map(|side| side as f64);
        let resized = if self.is_stretched { size } else { covering(source, size) };
        let [rows, columns] = [0, 1]
            .map(|axis| Axis::new(source[axis], resized[axis], self.size[axis], false, Filter::Bilinear));
        resample(picture, &rows, &columns)
    }
}

/// By the weights of ITU-R BT.601, in 16 bits, as in Pillow.
fn luma(pixel: [u8; 3]) -> u8 {
    let [red, green, blue] = pixel.map(u32::from);
    ((19_595 * red + 38_470 * green + 7_471 * blue + (1 << 15)) >> 16) as u8
}
