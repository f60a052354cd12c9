//! What is written for people to read: names stay text, and logs cost no more as they grow.

use shapewise::io::{NamedTensors, TensorFile};
use shapewise::network::{Config, Network, Registry};
use shapewise::prelude::*;

use crate::common::*;

const HOSTILE: &str = "a\x1b[2J\nb\u{202e}";
const ESCAPED: &str = r"a\u{1b}[2J\nb\u{202e}";

#[test]
fn names_stay_text_in_a_csv_file_and_a_chart() -> Result<()> {
    let folder = folder("hostile_logs");
    let mut history = History::new();
    let names = ["=1+1", "@SUM(A1)", "+1", "-1", " =1", "a=b", "größe", "<b>&\x1b\0\u{ffff}loss"];
    history.push(names.map(|name| (name, -1.)));
    history.save_csv(folder.join("csv"))?;
    history.save_svg(folder.join("svg"))?;
    let [csv, svg] = ["csv", "svg"].map(|name| std::fs::read_to_string(folder.join(name)).unwrap());
    let header = r"epoch,'=1+1,'@SUM(A1),'+1,'-1,' =1,a=b,größe,<b>&\u{1b}\u{0}\u{ffff}loss";
    assert_eq!(csv.lines().collect::<Vec<_>>(), [header, "1,-1,-1,-1,-1,-1,-1,-1,-1"]);
    assert_contains(&svg, &[r"&lt;b&gt;&amp;\u{1b}\u{0}\u{ffff}loss"]);
    assert_eq!(history.names(), names);
    Ok(())
}

#[test]
fn names_stay_text_in_listings_and_errors() -> Result<()> {
    let path = folder("hostile_names").join("file");
    NamedTensors::new().with(HOSTILE, &Tensor::new(0.5f32)).save_safetensors(&path)?;
    let file = TensorFile::open(&path)?;
    assert_eq!(file.entries()[0].name(), HOSTILE);
    assert_eq!(file.entries()[0].to_string(), format!("{ESCAPED} f32 []"));
    let build = |layer| Network::new(&Config::network([1], [layer]), &Registry::standard(), &mut Rng::new(0));
    let messages = [
        error_message(file.get::<Any, u8>(HOSTILE)),
        error_message(file.get::<Any, f32>("other")),
        error_message(Relu.load_weights(&path)),
        error_message(TensorFile::open(HOSTILE)),
        error_message(TensorFile::from_bytes(HOSTILE, &[][..])),
        error_message(Registry::standard().ops.get(HOSTILE)),
        error_message(build(Config::of(HOSTILE))),
        error_message(build(Config::of("dropout").set(HOSTILE, 1))),
    ];
    for message in messages {
        assert!(message.contains(ESCAPED) && !message.contains('\x1b'), "{message:?}");
    }
    Ok(())
}

type Rows = Tensor<shape![Batch]>;

fn one_batch() -> Result<Batches<Rows>> {
    Batches::new(Tensor::from_vec(vec![2.], [1])?, 1)
}

#[test]
fn names_stay_text_on_the_terminal() -> Result<()> {
    if child_path().is_none() {
        let printed = child("", &folder("hostile_terminal")).output().unwrap().stdout;
        assert_contains(&String::from_utf8(printed).unwrap(), &[&format!(" {ESCAPED} 2.000000\n")]);
        return Ok(());
    }
    let batches = one_batch()?;
    Trainer::new(&mut Param::new(Tensor::new(0f32)), &mut Sgd::new(0.), &batches)
        .validate_on(&batches)
        .metric(HOSTILE, |_, x| x.sum_all())
        .fit(|w, _| w.tensor())
        .map(drop)
}

/// The bytes that have been written to a file, as far as looking at it after each epoch shows.
#[cfg(unix)]
#[derive(Default)]
struct Written {
    bytes: u64,
    inode: u64,
    len: u64,
}

#[cfg(unix)]
impl Written {
    fn look_at(&mut self, path: &std::path::Path) {
        use std::os::unix::fs::MetadataExt;
        let file = path.metadata().unwrap();
        self.bytes += if file.ino() == self.inode { file.len() - self.len } else { file.len() };
        self.inode = file.ino();
        self.len = file.len();
    }
}

#[cfg(unix)]
#[test]
fn logs_are_not_written_whole_after_each_epoch() -> Result<()> {
    const EPOCHS: usize = 500;
    let folder = folder("long_logs");
    let paths = ["csv", "svg"].map(|name| folder.join(name));
    let written = std::cell::RefCell::new([Written::default(), Written::default()]);
    let done = std::cell::Cell::new(0);
    let history = Trainer::new(&mut Param::new(Tensor::new(1f32)), &mut Sgd::new(0.001), &one_batch()?)
        .epochs(EPOCHS)
        .csv(&paths[0])
        .svg(&paths[1])
        .verbosity(Verbosity::Silent)
        .fit(|w, _| {
            written.borrow_mut().iter_mut().zip(&paths).for_each(|(written, path)| written.look_at(path));
            // The table never lags.
            assert_eq!(std::fs::read_to_string(&paths[0]).unwrap().lines().count(), 1 + done.get());
            done.set(done.get() + 1);
            w.tensor()
        })?;
    history.save_csv(folder.join("whole csv"))?;
    history.save_svg(folder.join("whole svg"))?;
    let read = |name: &str| std::fs::read(folder.join(name)).unwrap();
    assert!(read("csv") == read("whole csv") && read("svg") == read("whole svg"));
    // Written whole each time, either would come to over 250 times its length.
    let [csv, svg] = written.into_inner();
    assert!(csv.bytes < 2 * csv.len, "{} bytes for a table of {}", csv.bytes, csv.len);
    assert!(svg.bytes < 150 * svg.len, "{} bytes for a chart of {}", svg.bytes, svg.len);
    Ok(())
}

#[test]
fn a_table_that_is_deleted_or_cut_meanwhile_is_written_again() -> Result<()> {
    let path = folder("disturbed_log").join("csv");
    let done = std::cell::Cell::new(0);
    Trainer::new(&mut Param::new(Tensor::new(4f32)), &mut Sgd::new(1.), &one_batch()?)
        .epochs(4)
        .csv(&path)
        .verbosity(Verbosity::Silent)
        .fit(|w, _| {
            match done.replace(done.get() + 1) {
                1 => std::fs::remove_file(&path).unwrap(),
                2 => std::fs::write(&path, "epoch").unwrap(),
                _ => {}
            }
            w.tensor()
        })?;
    let expected = "epoch,loss,learning_rate\n1,4,1\n2,3,1\n3,2,1\n4,1,1\n";
    assert_eq!(std::fs::read_to_string(&path).unwrap(), expected);
    Ok(())
}
