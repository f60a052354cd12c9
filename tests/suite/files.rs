//! Reading and writing safetensors, npy, npz and IDX. `tests/fixtures/make_files.py` made the files.

use std::io::Write;

use shapewise::io::{NamedTensors, TensorFile, find_idx};
use shapewise::models::{ModelFiles, load_language_model};
use shapewise::prelude::*;
use shapewise::{DType, Element};

use crate::common::*;

fn open(name: &str) -> TensorFile {
    TensorFile::open(fixture_file(name)).unwrap()
}

#[track_caller]
fn assert_holds(file: &TensorFile, name: &str, sizes: &[usize], expected: &[f64]) {
    let tensor = file.get::<Any, f64>(name).unwrap();
    assert_eq!((&tensor.sizes()[..], &tensor.to_vec().unwrap()[..]), (sizes, expected), "{name}");
}

/// Why the bytes, or a tensor in them, cannot be read.
#[track_caller]
fn refusal(bytes: &[u8]) -> String {
    let read_all = |file: TensorFile| {
        file.entries().iter().try_for_each(|entry| file.get::<Any, f64>(entry.name()).map(drop))
    };
    let message = error_message(TensorFile::from_bytes("some.file", bytes.to_vec()).and_then(read_all));
    assert!(message.starts_with("some.file: "), "{message}");
    message
}

fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

const IDX: &[u8] = &[0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 2, 0, 1, 0x80, 0xff];

#[test]
fn safetensors_are_read_at_any_alignment() -> Result<()> {
    let header = r#"{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},"b":{"dtype":"F32","shape":[2],"data_offsets":[1,9]}}"#;
    let path = folder("alignment").join("file");
    // The longer paddings make the file begin with `{`, or with what IDX and gzip begin with.
    for spaces in (0..8).chain([123, 0x8b1f, 0x8_0000].map(|length| length - header.len())) {
        let bytes =
            safetensors(&(header.to_owned() + &" ".repeat(spaces)), &[7, 0, 0, 0xc0, 0x3f, 0, 0, 0, 0xc0]);
        std::fs::write(&path, &bytes).unwrap();
        let file = TensorFile::open(&path)?;
        assert_eq!(file.get::<shape![1], u8>("a")?.to_vec()?, [7]);
        assert_eq!((file.get::<shape![2], f32>("b")? * 1.).to_vec()?, [1.5, -2.]);
        assert_contains(&refusal(&bytes[..bytes.len() - 1]), &["truncated", "claims 9 bytes", "holds 8"]);
    }
    Ok(())
}

#[test]
fn every_element_type_is_converted() {
    let file = open("types.safetensors");
    assert_eq!(file.entries().len(), 14);
    for entry in file.entries().iter().filter(|entry| entry.name() != "float8_e4m3fn") {
        assert_holds(&file, entry.name(), &[2], &[0., 1.]);
        assert_eq!(file.get::<Any, bool>(entry.name()).unwrap().to_vec().unwrap(), [false, true]);
    }
    assert_eq!(
        file.entry("int8").map(|entry| (entry.to_string(), entry.dtype())),
        Some(("int8 i8 [2]".into(), Some(DType::I32)))
    );
    assert_contains(
        &error_message(file.get::<Any, f32>("float8_e4m3fn")),
        &["types.safetensors", "f8_e4m3", "cannot hold"],
    );
}

#[test]
fn a_value_that_does_not_fit_is_never_changed() -> Result<()> {
    let path = folder("misfits").join("file");
    let tensors = NamedTensors::new()
        .with("label", &vector(&[3i64, -100]))
        .with("half", &vector(&[0.5f32]))
        .with("lowest", &vector(&[f32::MIN]));
    tensors
        .with("big", &vector(&[1e5f32, f32::INFINITY]))
        .with("nan", &vector(&[f64::NAN]))
        .save_safetensors(&path)?;
    let file = TensorFile::open(&path)?;
    assert_contains(
        &error_message(file.get::<Any, u32>("label")),
        &["`label` holds -100, which does not fit u32"],
    );
    assert_contains(&error_message(file.get::<Any, bool>("label")), &["holds 3"]);
    assert_contains(&error_message(file.get::<Any, i64>("half")), &["holds 0.5"]);
    assert_contains(&error_message(file.get::<Any, f16>("big")), &["holds 100000"]);
    assert_contains(&error_message(file.get::<Any, u8>("nan")), &["holds NaN"]);
    assert_contains(&error_message(file.get::<Any, bf16>("lowest")), &["does not fit bf16"]);
    assert_values(&file.get::<Any, bf16>("big")?, &[99840., f64::INFINITY]);
    assert_values(&file.get::<Any, f32>("nan")?, &[f64::NAN]);
    assert_contains(
        &error_message(file.get::<shape![3], i64>("label")),
        &["`label` does not fit", "must be 3"],
    );
    assert_contains(&error_message(file.get::<Any, f32>("lable")), &["no tensor `lable`", "`label`"]);
    assert_contains(&error_message(file.only::<Any, f32>()), &["one tensor is expected"]);
    Ok(())
}

#[test]
fn scalars_empty_tensors_and_views_round_trip() -> Result<()> {
    let (folder, x) = (folder("round_trip"), Tensor::<shape![2, 3]>::arange() + Tensor::new(0f32));
    x.eval()?;
    let cases: [(&str, DynTensor, &[usize], &[f64]); 6] = [
        ("s", Tensor::new(2.5f32).into_dyn(), &[], &[2.5]),
        ("no_rows", tensor(&[], &[0, 3]), &[0, 3], &[]),
        ("nothing", vector(&[]), &[0], &[]),
        ("transposed", x.t().into_dyn(), &[3, 2], &[0., 3., 1., 4., 2., 5.]),
        ("offset", x.narrow::<0, One>(1).into_dyn(), &[1, 3], &[3., 4., 5.]),
        ("stretched", Tensor::new([7f32]).expand::<shape![3]>().into_dyn(), &[3], &[7.; 3]),
    ];
    let tensors = cases.iter().fold(NamedTensors::new(), |all, (name, tensor, ..)| all.with(*name, tensor));
    tensors.clone().with_metadata("note", "naïve \"text\"").save_safetensors(folder.join("new/all"))?;
    let file = TensorFile::open(folder.join("new/all"))?;
    assert_eq!(file.metadata()["note"], "naïve \"text\"");
    for (name, tensor, sizes, expected) in &cases {
        assert_holds(&file, name, sizes, expected);
        tensors.save_npz(folder.join("all.npz"))?;
        shapewise::io::save_npy(folder.join(format!("{name}.npy")), tensor)?;
        assert_holds(&TensorFile::open(folder.join("all.npz"))?, name, sizes, expected);
        assert_holds(&TensorFile::open(folder.join(format!("{name}.npy")))?, name, sizes, expected);
    }
    assert_contains(
        &error_message(tensors.with("s", &x).save_safetensors(folder.join("twice"))),
        &["`s` is taken"],
    );
    Ok(())
}

#[test]
fn what_we_save_the_safetensors_crate_reads() -> Result<()> {
    fn with<T: Element>(all: NamedTensors) -> NamedTensors {
        all.with(T::DTYPE.to_string(), &vector(&[1u8, 0, 1]).cast::<T>())
    }
    let adders = [
        with::<u8>,
        with::<bool>,
        with::<f16>,
        with::<bf16>,
        with::<f32>,
        with::<i32>,
        with::<u32>,
        with::<f64>,
        with::<i64>,
        with::<u64>,
    ];
    let path = folder("theirs").join("file");
    adders.iter().fold(NamedTensors::new(), |all, add| add(all)).save_safetensors(&path)?;
    let bytes = std::fs::read(path).unwrap();
    let read = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(read.len(), 10);
    for (name, view) in read.iter() {
        assert_eq!((view.dtype().to_string().to_lowercase(), view.shape()), (name.to_owned(), &[3][..]));
        assert_eq!(
            (view.data().as_ptr().addr() - bytes.as_ptr().addr()) % (view.data().len() / 3),
            0,
            "{name}"
        );
    }
    assert_eq!(read.tensor("bf16").unwrap().data(), [0x80, 0x3f, 0, 0, 0x80, 0x3f]);
    Ok(())
}

#[test]
fn a_mapped_file_can_be_saved_over_and_is_never_written() -> Result<()> {
    let path = folder("mapped").join("file");
    NamedTensors::new().with("w", &Tensor::new([4f32, 5., 6.])).save_safetensors(&path)?;
    let read = || TensorFile::open(&path)?.get::<shape![3], f32>("w");
    let w = read()?;
    NamedTensors::new().with("w", &(&w * 2.)).save_safetensors(&path)?;
    assert_eq!((read()?.to_vec()?, w.to_vec()?), (vec![8., 10., 12.], vec![4., 5., 6.]));

    // A step would overwrite weights that nothing else holds.
    let mut param = Param::new(read()?);
    param.tensor().eval()?;
    let (_, grads) = value_and_grad(&param, |w| w.tensor().sum_all());
    Sgd::new(1.).step(&mut param, grads)?;
    assert_eq!((param.tensor().to_vec()?, read()?.to_vec()?), (vec![7., 9., 11.], vec![8., 10., 12.]));
    Ok(())
}

#[cfg(unix)]
#[test]
fn saving_follows_links_keeps_permissions_and_replaces_only_files() -> Result<()> {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (folder, tensors) = (folder("links"), NamedTensors::new().with("w", &Tensor::new(1f32)));
    std::fs::write(folder.join("real"), "old").unwrap();
    std::fs::set_permissions(folder.join("real"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("real", folder.join("link")).unwrap();
    tensors.save_safetensors(folder.join("link"))?;
    assert_holds(&TensorFile::open(folder.join("real"))?, "w", &[], &[1.]);
    assert_eq!(folder.join("real").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_contains(
        &error_message(tensors.save_safetensors(&folder)),
        &["cannot write", "links", "not a file"],
    );
    assert_eq!(folder.read_dir().unwrap().count(), 2);
    symlink("store/new", folder.join("dangling"))
        .and_then(|()| symlink("circle", folder.join("circle")))
        .unwrap();
    tensors.save_safetensors(folder.join("dangling"))?;
    assert!(folder.join("store/new").is_file());
    assert_contains(&error_message(tensors.save_safetensors(folder.join("circle"))), &["circle"]);
    Ok(())
}

#[test]
fn a_read_only_file_is_not_saved_over() -> Result<()> {
    use shapewise::network::{Config, Network, Registry};
    let folder = folder("read_only");
    let path = folder.join("file");
    std::fs::write(&path, "precious").unwrap();
    let mut permissions = path.metadata().unwrap().permissions();
    permissions.set_readonly(true);
    std::fs::set_permissions(&path, permissions).unwrap();
    let model = Param::new(Tensor::new(1f32));
    let config = Config::network([1], [Config::of("relu")]);
    let saves = [
        NamedTensors::new().save_safetensors(&path),
        NamedTensors::new().save_npz(&path),
        shapewise::io::save_npy(&path, &model.tensor()),
        model.save_weights(&path),
        Checkpoint::save(&path, &model, &Sgd::new(1.), &Progress::new(Rng::new(0))),
        Network::new(&config, &Registry::standard(), &mut Rng::new(0))?.save(&path),
        History::new().save_csv(&path),
        History::new().save_svg(&path),
    ];
    for save in saves {
        assert_contains(&error_message(save), &["cannot write", "it is read-only"]);
    }
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "precious");
    assert_eq!(folder.read_dir().unwrap().count(), 1);
    Ok(())
}

#[test]
fn idx_is_read_raw_or_gzipped_under_any_name() -> Result<()> {
    for bytes in [IDX.to_vec(), gzip(IDX), [gzip(&IDX[..5]), gzip(&IDX[5..])].concat()] {
        let file = TensorFile::from_bytes("labels.gz", bytes.clone())?;
        assert_eq!(file.entries()[0].to_string(), "labels u8 [2, 2]");
        assert_eq!(file.only::<shape![2, 2], u8>()?.to_vec()?, [0, 1, 128, 255]);
        assert_contains(&refusal(&bytes[..bytes.len() - 1]), &["truncated"]);
    }
    let mut wrong_sum = gzip(IDX);
    *wrong_sum.iter_mut().nth_back(5).unwrap() ^= 1;
    assert_contains(&refusal(&wrong_sum), &["gzip", "checksum"]);
    assert_contains(&refusal(&[IDX, &[0]].concat()), &["more than the 4 bytes"]);
    let types: [(u8, &[u8]); 5] = [
        (9, &[0xfe]),
        (11, &[0xff, 0xfe]),
        (12, &(-2i32).to_be_bytes()),
        (13, &(-2f32).to_be_bytes()),
        (14, &(-2f64).to_be_bytes()),
    ];
    for (code, value) in types {
        assert_holds(
            &TensorFile::from_bytes("x", [&[0, 0, code, 1, 0, 0, 0, 1], value].concat())?,
            "x",
            &[1],
            &[-2.],
        );
    }
    Ok(())
}

#[test]
fn idx_files_are_found_however_they_are_spelt() {
    const NAME: &str = "train-images-idx3-ubyte";
    let put = |path: &std::path::Path| {
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, IDX))
    };
    for spelling in [
        NAME,
        "train-images.idx3-ubyte",
        "Train_Images_idx3_ubyte.GZ",
        "MNIST/raw/train-images-idx3-ubyte.gz",
        "train-images-idx3-ubyte/train-images.idx3-ubyte",
    ] {
        let folder = folder("spellings");
        put(&folder.join(spelling)).and_then(|()| put(&folder.join("._train-images-idx3-ubyte"))).unwrap();
        assert_eq!(find_idx(&folder, NAME).unwrap(), folder.join(spelling));
        assert_contains(
            &error_message(find_idx(&folder, "t10k-images-idx3-ubyte")),
            &["spellings", "no t10k-images"],
        );
    }
    let folder = folder("spellings");
    ["digits", "fashion"].iter().for_each(|set| put(&folder.join(set).join(NAME)).unwrap());
    assert_contains(&error_message(find_idx(&folder, NAME)), &["both", "digits", "fashion"]);
}

#[test]
fn the_wrong_kind_of_file_is_named() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n";
    let cases: [(&[u8], &str); 10] = [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>", "an HTML page"),
        (b"\xef\xbb\xbf\r\n<html><body>Not found</body></html>", "an HTML page"),
        (&gzip(b"<!DOCTYPE html>"), "once unpacked, it is an HTML page"),
        (pointer.as_bytes(), "a Git LFS pointer"),
        (b"\x80\x02}q\x00.", "pickle"),
        (b"GGUF\x03\0\0\0\0", "GGUF"),
        (b"a,b,c\n1,2,3\n", "not a safetensors, npy, npz or IDX file"),
        (b"\x10\0\0", "truncated"),
        (
            &safetensors(r#"{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}"#, &[0; 4]),
            "header is damaged",
        ),
    ];
    cases.iter().for_each(|(bytes, cause)| assert_contains(&refusal(bytes), &[cause]));
    assert_contains(&error_message(TensorFile::open("no/such.file")), &["cannot read no/such.file: "]);
    assert_contains(
        &error_message(TensorFile::open(folder("no_model"))),
        &["no_model", "holds no safetensors"],
    );
}

#[test]
fn a_header_that_claims_too_much_is_refused() {
    let terabyte = [0, 0, 8, 2, 0, 0x10, 0, 0, 0, 0x10, 0, 0, 1];
    let cases = [
        ([&(1u64 << 60).to_le_bytes()[..], b"{}"].concat(), "claims a header of 1152921504606846976 bytes"),
        (
            safetensors(
                r#"{"a":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}"#,
                &[1],
            ),
            "claims 1099511627776 bytes",
        ),
        (
            safetensors(
                r#"{"a":{"dtype":"U8","shape":[0,4294967296,4294967296],"data_offsets":[0,0]}}"#,
                &[],
            ),
            "no file can hold",
        ),
        (terabyte.to_vec(), "claims 1099511627776 bytes"),
        (gzip(&terabyte), "claims 1099511627776 bytes"),
        ([&[0, 0, 14, 3][..], &[0xff; 12]].concat(), "no file can hold"),
    ];
    cases.iter().for_each(|(bytes, cause)| assert_contains(&refusal(bytes), &[cause]));
}

type Cnn = (Conv2d<1, 2, 3>, BatchNorm<Const<2>>, Relu, Flatten<Const<8>>, Linear<8, 3>);

fn assert_runs_as_in_pytorch(file: &TensorFile) -> Result<()> {
    let rng = &mut Rng::new(0);
    let mut model: Cnn = (Conv2d::new(rng), BatchNorm::new(), Relu, Flatten::new(), Linear::new(rng));
    model.load_weights_from(file)?;
    model.set_training(false);
    let run = open("cnn_run.safetensors");
    assert_values(
        &model.forward(&run.get::<shape![2, 1, 4, 4], f32>("input")?),
        &run.get::<Any, f64>("output")?.to_vec()?,
    );
    Ok(())
}

#[test]
fn a_sharded_pytorch_model_gives_pytorchs_outputs() -> Result<()> {
    const INDEX: &str = "model.safetensors.index.json";
    const SHARD: &str = "model-00002-of-00002.safetensors";
    assert_runs_as_in_pytorch(&open("sharded"))?;
    let copy = folder("shards");
    for file in fixture_file("sharded").read_dir().unwrap().flatten() {
        std::fs::copy(file.path(), copy.join(file.file_name())).unwrap();
    }
    let index = std::fs::read_to_string(copy.join(INDEX)).unwrap();
    let with_index = |text: String| {
        std::fs::write(copy.join(INDEX), text).unwrap();
        TensorFile::open(copy.join(INDEX))
    };
    assert_runs_as_in_pytorch(&with_index(format!("\u{feff}{}", index.replace('\n', "\r\n")))?)?;
    assert_contains(
        &error_message(with_index(index.replace("4.bias", "5.bias"))),
        &["lists `5.bias`", SHARD],
    );
    assert_contains(
        &error_message(with_index(index.replace("model-00002", "../x"))),
        &["outside its folder"],
    );
    assert_contains(&error_message(with_index("{\"n_layer\": 12}".into())), &[INDEX, "weight_map"]);
    NamedTensors::new().save_safetensors(copy.join("model.safetensors"))?;
    assert_contains(&error_message(TensorFile::open(&copy)), &["several models", INDEX]);
    std::fs::write(copy.join(SHARD), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_contains(&error_message(with_index(index.clone())), &[SHARD, "Git LFS"]);
    std::fs::remove_file(copy.join(SHARD)).unwrap();
    assert_contains(&error_message(with_index(index)), &["cannot read the shard", SHARD]);
    Ok(())
}

#[test]
fn a_whole_file_beside_an_index_of_other_files_is_an_error() -> Result<()> {
    // The files that are there, the shards that the index lists, and the file that is opened or the refusal.
    let cases: [(&[&str], &[&str], Result<&str, &str>); 7] = [
        (&["model"], &["a", "b"], Err("its shard a.safetensors is missing")),
        (&["model", "a"], &["a", "b"], Err("its shard b.safetensors is missing")),
        (&["model"], &["model"], Ok("model.safetensors")),
        (&["model", "a"], &["a"], Err("several models")),
        (&["model"], &["model", "b"], Err("its shard b.safetensors is missing")),
        (&["a"], &["a", "b"], Err("cannot read the shard")),
        (&["adapter"], &["a", "b"], Err("cannot read the shard")),
    ];
    let write_index = |path: std::path::PathBuf, shards: &[&str]| {
        let listed: Vec<_> = shards.iter().map(|name| format!(r#""{name}": "{name}.safetensors""#)).collect();
        std::fs::write(path, format!(r#"{{"weight_map": {{{}}}}}"#, listed.join(","))).unwrap();
    };
    for (files, shards, expected) in cases {
        let folder = folder("stale_index");
        for name in files {
            let tensors = NamedTensors::new().with(*name, &Tensor::new(1f32));
            tensors.save_safetensors(folder.join(format!("{name}.safetensors")))?;
        }
        write_index(folder.join("model.safetensors.index.json"), shards);
        match expected {
            Ok(name) => assert_eq!(TensorFile::open(&folder)?.path(), folder.join(name)),
            Err(cause) => assert_contains(&error_message(TensorFile::open(&folder)), &[cause]),
        }
    }
    let folder = folder("stale_index");
    NamedTensors::new().with("w", &Tensor::new(1f32)).save_safetensors(folder.join("unet.safetensors"))?;
    write_index(folder.join("unet.safetensors.index.json"), &["gone"]);
    assert_contains(
        &error_message(TensorFile::open(&folder)),
        &["gone.safetensors is missing", "delete the index"],
    );
    assert_holds(&TensorFile::open(folder.join("unet.safetensors"))?, "w", &[], &[1.]);
    Ok(())
}

#[test]
fn names_and_layouts_can_be_mapped() -> Result<()> {
    let path = folder("mapping").join("file");
    let kernel = Tensor::new([[1f32, 2., 3.], [4., 5., 6.]]).cast::<bf16>();
    NamedTensors::new()
        .with("dense/kernel", &kernel)
        .with("mask", &Tensor::new(true))
        .save_safetensors(&path)?;
    let (file, mut layer) = (TensorFile::open(&path)?, Linear::<2, 3>::new(&mut Rng::new(0)).without_bias());
    layer.load_weights_from(
        &file.renamed(|name| name.ends_with("kernel").then(|| "weight".into()))?.transposed(|_| true),
    )?;
    assert_values(&layer.forward(&Tensor::new([1., 10.])), &[41., 52., 63.]);
    let (_, grads) = value_and_grad(&layer, |layer| layer.forward(&Tensor::new([1., 10.])).sum_all());
    Sgd::new(0.1).step(&mut layer, grads)?;
    assert_values(&layer.weight.tensor(), &[0.9, 3., 1.9, 4., 2.9, 5.]);
    assert_contains(&error_message(file.renamed(|_| Some("same".into()))), &["two of its tensors", "`same`"]);
    Ok(())
}

#[test]
fn tied_weights_are_saved_once_and_load_under_any_of_their_paths() -> Result<()> {
    let (path, w) = (folder("ties").join("file"), Param::new(Tensor::new([1f32, 2.])));
    let mut model = (w.tie(), w);
    model.save_weights(&path)?;
    assert_eq!(format!("{:?}", TensorFile::open(&path)?.entries()), "[0 f32 [2]]");
    let (three, four) = (Tensor::new([3f32, 3.]), Tensor::new([4f32, 4.]));
    for (tensors, expected) in [
        (NamedTensors::new().with("1", &three), 3.),
        (NamedTensors::new().with("0", &four).with("1", &four), 4.),
    ] {
        tensors.save_safetensors(&path).and_then(|()| model.load_weights(&path))?;
        assert_values(&(model.0.tensor() + model.1.tensor()), &[2. * expected; 2]);
    }
    NamedTensors::new().with("0", &three).with("1", &four).save_safetensors(&path)?;
    assert_contains(&error_message(model.load_weights(&path)), &["`1` differs from `0`"]);
    Ok(())
}

mod numpy {
    use super::*;

    fn npy(dictionary: &str, data: &[u8]) -> Vec<u8> {
        [b"\x93NUMPY\x01\0", &(dictionary.len() as u16).to_le_bytes()[..], dictionary.as_bytes(), data]
            .concat()
    }

    #[test]
    fn arrays_are_read_in_any_order_of_axes_and_bytes() -> Result<()> {
        assert_holds(&open("fortran.npy"), "fortran", &[2, 3], &[1., 3., 5., 2., 4., 6.]);
        assert_holds(&open("big_endian.npy"), "big_endian", &[2], &[1.5, -2.]);
        assert_holds(&open("version_3.npy"), "version_3", &[], &[2.5]);
        let python_2 = npy("{'descr': '|u1', 'fortran_order': False, 'shape': (1L, 2L), }\n", &[7, 8]);
        assert_holds(&TensorFile::from_bytes("x", python_2)?, "x", &[1, 2], &[7., 8.]);
        let (types, counting) = (open("types.npz"), (0..24).map(f64::from).collect::<Vec<_>>());
        assert_eq!(types.entries().len(), 23);
        types.entries().iter().for_each(|entry| assert_holds(&types, entry.name(), &[2, 3, 4], &counting));
        assert_runs_as_in_pytorch(&open("cnn.npz"))
    }

    #[test]
    fn zip64_archives_are_read_stored_or_deflated() {
        for name in ["stored.npz", "deflated.npz"] {
            let mut bytes = std::fs::read(fixture_file(name)).unwrap();
            assert_eq!(
                (&bytes[18..26], &bytes[35..37]),
                (&[0xff; 8][..], &[1, 0][..]),
                "the sizes are in a zip64 field"
            );
            assert_eq!(format!("{:?}", open(name).entries()), "[a f32 [3], b i64 [1, 1]]");
            assert_holds(&open(name), "a", &[3], &[1., 2., 3.]);
            assert_holds(&open(name), "b", &[1, 1], &[4.]);
            assert_contains(&refusal(&bytes[..bytes.len() - 30]), &["truncated"]);
            let last_of_a = bytes.windows(4).rposition(|magic| magic == b"PK\x03\x04").unwrap() - 3;
            bytes[last_of_a] ^= 4;
            assert_contains(&refusal(&bytes), &["cannot be unpacked"]);
        }
    }

    #[test]
    fn an_array_that_no_tensor_can_hold_leaves_the_others_readable() {
        let file = open("odd.npz");
        assert_holds(&file, "flags", &[2], &[1., 0.]);
        assert_holds(&file, "negative", &[2], &[-3., 4.]);
        for (name, kind) in [("text", "<U2"), ("complex", "<c16"), ("record", "record"), ("objects", "|O")] {
            assert_contains(&error_message(file.get::<Any, f32>(name)), &["odd.npz", name, kind]);
        }
    }

    #[test]
    fn damage_and_false_claims_are_named() {
        let with_shape = |shape: &str| {
            npy(&format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}"), &[0; 7])
        };
        let cases = [
            (with_shape("(2,)"), "claims 8 bytes of data, but it holds 7"),
            (with_shape("(1000000000000,)"), "claims 4000000000000 bytes"),
            (with_shape("(4294967296, 4294967296)"), "no file can hold"),
            (with_shape("(-1,)"), "header is damaged"),
            (with_shape("(2,)")[..20].to_vec(), "ends inside its npy header"),
            (b"\x93NUMPY\x02\0\xff\xff\xff\xff".to_vec(), "the limit is 10000"),
            (b"\x93NUMPY\x04\0\0\0".to_vec(), "npy version 4"),
            (std::fs::read(fixture_file("pickle.pt")).unwrap(), "PyTorch or Python pickle"),
        ];
        cases.iter().for_each(|(bytes, cause)| assert_contains(&refusal(bytes), &[cause]));
    }
}

#[test]
fn reading_one_tensor_of_a_damaged_or_newer_file_of_ours_is_an_error() -> Result<()> {
    for name in ["checkpoint_v1.safetensors", "network_v1.safetensors", "../models/adapters_v1.safetensors"] {
        let mut bytes = std::fs::read(fixture_file(name)).unwrap();
        let at = bytes.len() - 8;
        bytes[at] ^= 1;
        let file = TensorFile::from_bytes(name, bytes)?;
        let first = file.entries()[0].name();
        assert_contains(&error_message(file.get::<Any, f64>(first)), &["it is damaged"]);
        let alone = file.renamed(|name| (name == first).then(|| "w".to_owned()))?;
        assert_contains(&error_message(alone.only::<Any, f64>()), &["it is damaged"]);
    }
    let (path, newer) = (folder("newer_get").join("file"), NamedTensors::new().with("w", &Tensor::new(1f32)));
    newer.with_metadata("shapewise.adapters", "99").save_safetensors(&path)?;
    assert!(matches!(TensorFile::open(&path)?.get::<Any, f32>("w"), Err(Error::NewerFormat { .. })));
    Ok(())
}

/// `model-0000N-of-00003.gguf`, which `llama-gguf-split` has made of `gguf/qwen2.gguf`.
pub fn gguf_part(number: usize) -> (String, Vec<u8>) {
    let name = format!("model-0000{number}-of-00003.gguf");
    let bytes = std::fs::read(fixture_file("../gguf_files").join(&name)).unwrap();
    (name, bytes)
}

#[test]
fn a_split_gguf_file_is_opened_by_any_of_its_parts() -> Result<()> {
    let load = |path| load_language_model(&ModelFiles::open(path)?, Precision::Stored);
    let whole = weights(&load(fixture_file("../gguf/qwen2.gguf"))?);
    for number in 1..=3 {
        assert_eq!(weights(&load(fixture_file("../gguf_files").join(gguf_part(number).0))?), whole);
    }
    Ok(())
}

#[test]
fn a_missing_or_foreign_part_of_a_gguf_file_is_named() {
    let folder = folder("split_gguf");
    let [first, second, third] = [1, 2, 3].map(gguf_part);
    for (name, bytes) in [&first, &third] {
        std::fs::write(folder.join(name), bytes).unwrap();
    }
    let refusal = |name: &str| error_message(ModelFiles::open(folder.join(name)));
    assert_contains(&refusal(&first.0), &[&format!("its part {} is missing", second.0)]);

    let read = |name| std::fs::read(fixture_file(name)).unwrap();
    let cases = [
        (read("../gguf_files/other-00002-of-00003.gguf"), "it is not part 2 of the model"),
        (read("../gguf/qwen2.gguf"), "it is not part 2 of the model"),
        (third.1, "it is not part 2 of the model"),
        (second.1[..second.1.len() / 2].to_vec(), "truncated"),
    ];
    for (bytes, cause) in cases {
        std::fs::write(folder.join(&second.0), bytes).unwrap();
        assert_contains(&refusal(&first.0), &[&second.0, cause]);
    }
    std::fs::write(folder.join("renamed.gguf"), first.1).unwrap();
    assert_contains(&refusal("renamed.gguf"), &["one of 3 parts", "must end in `-00001-of-00003.gguf`"]);
}
