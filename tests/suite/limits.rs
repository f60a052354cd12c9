//! Configs, headers and data that ask for too much: each is refused, in a few lines, and nothing aborts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shapewise::io::{NamedTensors, TensorFile};
use shapewise::network::{Config, LayerPlugin, Network, Registry};
use shapewise::prelude::*;

use crate::common::*;

#[track_caller]
fn assert_refused<R>(result: Result<R>, parts: &[&str]) {
    let message = error_message(result);
    assert!(message.len() < 4000, "the message has {} bytes", message.len());
    assert!(message.lines().count() < 30, "the message has {} lines", message.lines().count());
    assert_contains(&message, parts);
}

fn build(config: &Config) -> Result<Network> {
    Network::new(config, &Registry::standard(), &mut Rng::new(0))
}

fn safetensors(header: &str) -> Result<TensorFile> {
    TensorFile::from_bytes("file", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
}

#[test]
fn a_network_of_too_many_layers_is_refused_before_any_is_built() -> Result<()> {
    let built = Arc::new(AtomicUsize::new(0));
    let counter = built.clone();
    let counting = LayerPlugin::new(
        move |(), _| {
            counter.fetch_add(1, Relaxed);
            Ok(Relu)
        },
        |_, x: &DynTensor| x.clone(),
    );
    let mut registry = Registry::empty();
    registry.layers.add("counting", counting)?;
    let of_layers = |count| {
        let config = Config::network([2], vec![Config::of("counting"); count]);
        Network::new(&config, &registry, &mut Rng::new(0))
    };
    assert_refused(of_layers(60_000), &["`layers`", "60000 layers", "the limit is 10000"]);
    assert_eq!(built.load(Relaxed), 0);
    assert_eq!(of_layers(10_000)?.output_sizes(), [2]);
    Ok(())
}

#[test]
fn a_decoder_cannot_hide_too_many_layers() {
    let decoder =
        |layers: usize| Config::of("decoder").set("layers", layers).set("heads", 1).set("hidden", 1);
    assert_refused(build(&Config::network([1, 1], [decoder(2001)])), &["2001 layers", "the limit is 2000"]);
    let many = Config::network([1, 1], vec![decoder(500); 12]);
    assert_refused(build(&many), &["(`decoder`)", "more than 50000 parameters and buffers"]);
}

#[test]
fn a_network_of_too_many_axes_is_refused() {
    let relu = || [Config::of("relu")];
    assert_refused(build(&Config::network(vec![1; 100_000], relu())), &["`input`", "100000 axes", "is 63"]);
    assert_eq!(build(&Config::network([1; 63], relu())).unwrap().output_sizes(), [1; 63]);
    let reshape = Config::of("reshape").set("sizes", vec![1; 100_000]);
    assert_refused(build(&Config::network([1], [reshape])), &["`reshape`", "100000 axes"]);
    // Each adds an axis.
    let embeddings = vec![Config::of("embedding").set("ids", 1).set("width", 1); 70];
    assert_refused(build(&Config::network([1], embeddings)), &["layer 62", "64 axes"]);
}

#[test]
fn a_config_that_is_too_long_is_not_parsed() {
    let values = format!("[{}0]", "0,".repeat(2_000_000));
    assert_refused(Config::from_json(&values), &["more than 2000000 values"]);
    assert_refused(Config::from_toml(&format!("a = {values}")), &["the limit for TOML is 4000000"]);
    // Commas in a string part no values.
    assert!(Config::from_json(&format!(r#"{{"a": "\"{values}"}}"#)).is_ok());
    let path = folder("long_config").join("config.json");
    std::fs::File::create(&path).unwrap().set_len(100_000_001).unwrap();
    assert_refused(Config::open(&path), &["config.json", "more than 100000000 bytes"]);
}

#[test]
fn a_long_shape_is_refused_without_being_read_to_its_end() {
    // A reader that went on would complain of the end instead.
    let header = format!(r#"{{"w":{{"dtype":"U8","shape":[{}the end"#, "1,".repeat(100_000));
    assert_refused(safetensors(&header), &["`w`", "axes", "the limit is 64"]);
    let npy = format!("{{'descr':'|u1','fortran_order':False,'shape':({})}}", "1,".repeat(4000));
    let npy = [b"\x93NUMPY\x01\0", &(npy.len() as u16).to_le_bytes()[..], npy.as_bytes()].concat();
    assert_refused(TensorFile::from_bytes("npy", npy), &["4000 axes", "the limit is 64"]);
    let idx = [&[0, 0, 8, 255][..], &[0; 4 * 255]].concat();
    assert_refused(TensorFile::from_bytes("idx", idx), &["255 axes", "the limit is 64"]);
}

#[test]
fn headers_and_indexes_hold_a_limited_number_of_names() {
    let metadata = format!(r#"{{"__metadata__":{{{}the end"#, r#""":"","#.repeat(1_000_001));
    assert_refused(safetensors(&metadata), &["more than 1000000"]);
    let name = "n".repeat(70_000);
    let header = format!(r#"{{"{name}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}}}"#);
    assert_refused(safetensors(&header), &["a name of 70000 bytes", "the limit is 65000"]);
    let index = folder("long_index").join("index.json");
    std::fs::write(&index, format!(r#"{{"weight_map":{{{}the end"#, r#""":"","#.repeat(1_000_001))).unwrap();
    assert_refused(TensorFile::open(&index), &["more than 1000000 values"]);
}

#[test]
fn what_could_not_be_read_back_is_not_saved() {
    let path = folder("unreadable").join("file");
    let deep = tensor(&[1f32], &[1; 65]);
    let long_name = NamedTensors::new().with("n".repeat(70_000), &Tensor::new(1f32));
    assert_refused(NamedTensors::new().with("w", &deep).save_safetensors(&path), &["65 axes"]);
    assert_refused(NamedTensors::new().with("w", &deep).save_npz(&path), &["65 axes"]);
    assert_refused(shapewise::io::save_npy(&path, &deep), &["65 axes"]);
    assert_refused(long_name.save_safetensors(&path), &["a name of 70000 bytes"]);
    assert!(!path.exists());
}

#[test]
fn the_json_in_a_checkpoint_is_limited() -> Result<()> {
    let path = folder("long_checkpoint").join("run");
    Checkpoint::save(&path, &Relu, &Sgd::new(0.1), &Progress::new(Rng::new(0)))?;
    let mut metadata = TensorFile::open(&path)?.metadata().clone();
    metadata.insert("shapewise.optimizer".into(), format!(r#"{{"schedule":[{}"#, "0,".repeat(20_000)));
    let header = serde_json::json!({
        "__metadata__": metadata,
        "shapewise.checksum": { "dtype": "U8", "shape": [4], "data_offsets": [0, 4] },
    })
    .to_string();
    let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    let file = TensorFile::from_bytes("run", bytes)?;
    assert_refused(Checkpoint::open_from(&file), &["`shapewise.optimizer`", "more than 10000 values"]);
    Ok(())
}

#[test]
fn a_message_does_not_grow_with_its_input() -> Result<()> {
    let long = "x".repeat(50_000);
    assert_refused(safetensors(&format!(r#"{{"w":{{"dtype":"{long}"}}}}"#)), &["damaged", "left out"]);
    assert_refused(build(&Config::network([1], [Config::of(&long)])), &["no layer", "the closest are"]);
    let unknown_field = Config::of("dropout").set(&long, 1);
    assert_refused(build(&Config::network([1], [unknown_field])), &["unknown field", "`rate`"]);
    assert_refused(
        build(&Config::network([1], [Config::network(vec![1; 50_000], [])])),
        &["expected a name"],
    );
    assert_refused(TensorFile::open(&long), &["cannot read"]);

    let path = folder("long_misfit").join("file");
    NamedTensors::new().with(long, &Tensor::new(1f32)).save_safetensors(&path)?;
    let loaded = Linear::<1, 1>::new(&mut Rng::new(0)).load_weights(&path);
    assert_refused(loaded, &["missing: `weight`", "unexpected: `xxx", "left out"]);
    Ok(())
}

#[test]
fn a_dataset_too_large_to_shuffle_is_an_error() -> Result<()> {
    struct Numbers;
    impl Dataset for Numbers {
        type Batch = Vec<usize>;

        fn count(&self) -> Result<usize> {
            Ok(1 << 58)
        }

        fn batch(&self, examples: &[usize], _: &mut Rng) -> Result<Vec<usize>> {
            Ok(examples.to_vec())
        }
    }
    let first = |batches: Batches<Numbers>| batches.epoch_from(0, 1).next().unwrap();
    assert_eq!(first(Batches::new(Numbers, 2)?)?, [2, 3]);
    assert!(matches!(first(Batches::new(Numbers, 2)?.shuffled(0)), Err(Error::OutOfMemory { .. })));
    assert!(matches!(first(Batches::new(Numbers, 1 << 57)?), Err(Error::OutOfMemory { .. })));
    Ok(())
}

#[test]
fn layers_of_absurd_sizes_do_not_abort() {
    let rotary = Rotary::<Const<2>>::new(10_000., Pairing::HalfSplit);
    let x = DynTensor::<f32>::zeros_sized(Sizes::any([1 << 46, 2]));
    let turned = rotary.at(0, 1 << 46).forward(&x).narrow::<0, One>(0);
    assert_contains(&error_message(turned.to_vec()), &["cannot allocate"]);
    let wide = || Rotary::new_sized(Seq::size(1 << 58), 10_000., Pairing::HalfSplit);
    assert_contains(&panic_message(wide), &["Rotary", "the limit is 1048576"]);
    let deep = || Decoder::<One, One, One>::new(1 << 48, 0., &mut Rng::new(0));
    assert_contains(&panic_message(deep), &["Decoder", "the limit is 65535"]);
}

#[cfg(target_os = "linux")]
#[test]
fn widening_a_file_beyond_the_memory_is_an_error() {
    const VALUES: u32 = 600_000_000;
    if let Some(path) = child_path() {
        let read = TensorFile::open(path).unwrap().only::<Any, i32>();
        return assert!(matches!(read, Err(Error::OutOfMemory { bytes: 2_400_000_000, .. })));
    }
    // IDX of i8, which is read as i32. The file is a hole, and takes no room.
    let path = folder("widening").join("file");
    std::fs::write(&path, [[0, 0, 9, 1], VALUES.to_be_bytes()].concat()).unwrap();
    std::fs::File::options().write(true).open(&path).unwrap().set_len(8 + u64::from(VALUES)).unwrap();
    let output = child("ulimit -v 2000000", &path).output().unwrap();
    std::fs::remove_file(path).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
