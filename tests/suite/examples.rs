//! The examples, run as a user runs them.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use crate::common::{assert_contains, chosen_device, fixture_file, folder};

const FEATURES: [(bool, &str); 14] = [
    (cfg!(feature = "audio"), "--features=audio"),
    (cfg!(feature = "blas"), "--features=blas"),
    (cfg!(feature = "cuda"), "--features=cuda"),
    (cfg!(feature = "hip"), "--features=hip"),
    (cfg!(feature = "hub"), "--features=hub"),
    (cfg!(feature = "image"), "--features=image"),
    (cfg!(feature = "linalg"), "--features=linalg"),
    (cfg!(feature = "llguidance"), "--features=llguidance"),
    (cfg!(feature = "mpi"), "--features=mpi"),
    (cfg!(feature = "ndarray"), "--features=ndarray"),
    (cfg!(feature = "onnx"), "--features=onnx"),
    (cfg!(feature = "pretrained"), "--features=pretrained"),
    (cfg!(feature = "server"), "--features=server"),
    (cfg!(feature = "tokenizers"), "--features=tokenizers"),
];

pub fn command(example: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command
        .args(["run", "--quiet", "--example", example])
        .args((!cfg!(debug_assertions)).then_some("--release"));
    // With other features, it would be built again.
    command.args(FEATURES.into_iter().filter(|(is_on, _)| *is_on).map(|(_, flag)| flag));
    // Build scripts watch what cargo has set for this test, and would have everything built again.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_MANIFEST_", "CARGO_PKG_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    command.arg("--").args(arguments).current_dir(env!("CARGO_MANIFEST_DIR"));
    command.args(
        chosen_device().filter(|_| !arguments.contains(&"--device")).map(|name| format!("--device={name}")),
    );
    command
}

pub fn run(example: &str, arguments: &[&str], environment: &[(&str, &str)]) -> Output {
    command(example, arguments).envs(environment.iter().copied()).output().unwrap()
}

/// The one line that says what is wrong.
#[track_caller]
pub fn failure(output: Output) -> String {
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && error.lines().count() == 1, "{error}");
    error
}

pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    String::from_utf8(output.stdout).unwrap()
}

fn file(name: &str, contents: &[u8]) -> String {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, contents).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn tiny_lm_learns_and_gives_the_same_output_on_one_and_two_threads() {
    // The shortest corpus that it takes, and not UTF-8.
    let corpus = file("latin-1.txt", &b"abc\xe9\r\n".repeat(215));
    let flags = "--steps 21 --log-interval 7 --eval-interval 20 --learning-rate 1e-3 --generate 2 --prompt a --temperature 0";
    let arguments: Vec<&str> = [&corpus[..]].into_iter().chain(flags.split(' ')).collect();
    let [alone, shared] =
        ["1", "2"].map(|threads| stdout(run("tiny_lm", &arguments, &[("RAYON_NUM_THREADS", threads)])));
    assert_eq!(alone, shared);

    let lines: Vec<(&str, &str)> =
        alone.lines().map(|line| line.rsplit_once(' ').unwrap_or((line, ""))).collect();
    let labels = [
        "parameters",
        "step 7 loss",
        "step 14 loss",
        "step 20 validation loss",
        "step 21 loss",
        "step 21 validation loss",
        "abc",
    ];
    assert_eq!(lines.iter().map(|line| line.0).collect::<Vec<_>>(), labels);
    assert_eq!((lines[0].1, lines[5].1.len()), ("1902976", 8));
    assert!(lines[5].1.parse::<f64>().unwrap() < 1.0, "{alone}");
}

#[test]
fn tiny_lm_needs_no_corpus() {
    let printed = stdout(run("tiny_lm", &["--steps", "3", "--generate", "1"], &[]));
    let loss = printed.lines().find_map(|line| line.strip_prefix("step 3 validation loss ")).unwrap();
    // The text changes with the manual, but on any text a few steps beat a blind guess.
    assert!(loss.parse::<f64>().unwrap() < 256f64.ln(), "{printed}");
}

#[test]
#[ignore = "it trains for up to a minute"]
fn most_words_of_tiny_lms_first_sample_are_real() {
    let words = |text: &str| -> Vec<String> {
        text.split(|c: char| !c.is_alphabetic())
            .filter(|word| word.len() > 2)
            .map(str::to_lowercase)
            .collect()
    };
    let manual = words(concat!(include_str!("../../README.md"), include_str!("../../docs/architecture.md")));
    let printed = stdout(run("tiny_lm", &["--generate", "1000"], &[]));
    let sample = words(printed.rsplit_once("validation loss").unwrap().1);
    let real = sample.iter().filter(|word| manual.contains(word)).count();
    assert!(sample.len() > 50 && 2 * real > sample.len(), "{real} real words in {printed}");
}

#[test]
fn tiny_lm_names_the_cause_of_bad_input_in_one_line() {
    let (empty, short) = (file("empty.txt", b""), file("short.txt", &[b'a'; 1289]));
    let cases: [(&[&str], &str, &str); 10] = [
        (&["no-such-file.txt"], "", "cannot read the corpus no-such-file.txt: "),
        (&[&empty], "", "empty.txt is empty"),
        (&[&short], "", "is too short: it has 1289 bytes and needs 1290"),
        (
            &["--batch-size", "0"],
            "",
            "'0' for '--batch-size <BATCH_SIZE>': expected a whole number of at least 1",
        ),
        (&["--batch-size", "99999999999999999"], "", "does not fit in memory"),
        (
            &["--dropout", "1"],
            "",
            "'1' for '--dropout <DROPOUT>': expected a number of at least 0 and below 1",
        ),
        (&["--learning-rate", "-1"], "", "expected a number above 0"),
        (&["--steps", "many"], "", "invalid value 'many' for '--steps <STEPS>'"),
        (&["--step-count", "3"], "", "unexpected argument '--step-count'"),
        (&[], "sse9", "SHAPEWISE_ISA is \"sse9\"; set it to portable, neon, avx2 or avx512"),
    ];
    for (arguments, isa, cause) in cases {
        assert_contains(&failure(run("tiny_lm", arguments, &[("SHAPEWISE_ISA", isa)])), &[cause]);
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn tiny_lm_does_not_train_alone_on_each_of_several_ranks() {
    assert_contains(
        &failure(run("tiny_lm", &[], &[("OMPI_COMM_WORLD_SIZE", "2")])),
        &["built without `--features mpi`"],
    );
}

#[test]
fn autograd_prints_a_graph_and_its_gradients() {
    // x w = [3, -2.5], so only the first row counts, with a slope of 2 (3 - 1) = 4.
    let printed = stdout(run("autograd", &[], &[]));
    for expected in ["= matmul(", "loss = 5.\n", "dloss/dw = [ 4.  8. 12.]", "/dw = [12. 24. 36.]"] {
        assert!(printed.contains(expected), "{printed}");
    }
    assert!(stdout(run("autograd", &["--dot"], &[])).starts_with("digraph {"));
}

fn tiny_lm(flags: &str, checkpoint: &Path) -> Output {
    let arguments = flags.split(' ').chain(["--generate", "3", "--checkpoint", checkpoint.to_str().unwrap()]);
    run("tiny_lm", &arguments.collect::<Vec<_>>(), &[])
}

#[test]
fn tiny_lm_resumes_bit_for_bit_in_a_new_process() {
    let folder = folder("tiny_lm_resumed");
    let (whole, halves) = (folder.join("whole"), folder.join("halves"));
    let unbroken = stdout(tiny_lm("--steps 40 --dropout 0.2 --seed 3", &whole));
    stdout(tiny_lm("--steps 20 --dropout 0.2 --seed 3", &halves));
    let resumed = stdout(tiny_lm("--steps 40 --resume", &halves));
    assert!(std::fs::read(&whole).unwrap() == std::fs::read(&halves).unwrap());
    assert_eq!(
        unbroken.split_once("step 30").unwrap().1,
        resumed.strip_prefix("parameters 1902976\nstep 30").unwrap()
    );

    // Forgetting `--resume` loses nothing.
    stdout(tiny_lm("--steps 0", &halves));
    assert!(std::fs::read(&whole).unwrap() == std::fs::read(folder.join("halves.1")).unwrap());
    assert_contains(&failure(tiny_lm("--resume", &folder.join("absent"))), &["cannot read", "absent"]);
    assert_contains(&failure(run("tiny_lm", &["--resume"], &[])), &["--checkpoint"]);
}

#[cfg(unix)]
#[test]
fn tiny_lm_saves_on_ctrl_c() {
    use std::io::{BufRead, BufReader};
    let path = folder("tiny_lm_interrupted").join("run");
    let flags =
        ["--log-interval", "1", "--checkpoint-interval", "1000", "--checkpoint", path.to_str().unwrap()];
    let mut process = command("tiny_lm", &flags).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.nth(2).unwrap().starts_with("step 2 loss"));
    assert!(
        Command::new("sh").args(["-c", &format!("kill -INT {}", process.id())]).status().unwrap().success()
    );
    let steps = 2 + lines.filter(|line| !line.contains("validation")).count();
    assert_eq!(process.wait().unwrap().code(), Some(130));
    assert_eq!(shapewise::train::Checkpoint::open(path).unwrap().progress().batch, steps);
}

#[test]
fn mnist_learns_and_names_bad_data() {
    // The class is the row that is bright.
    let folder = folder("mnist");
    let write = |name: &str, sizes: &[u32], data: Vec<u8>| {
        let header =
            [0, 0, 8, sizes.len() as u8].into_iter().chain(sizes.iter().flat_map(|size| size.to_be_bytes()));
        std::fs::write(folder.join(name), header.chain(data).collect::<Vec<_>>()).unwrap();
    };
    for (set, count) in [("train", 330), ("t10k", 20)] {
        let pixels = (0..count * 784).map(|at| if at % 784 / 56 == at / 784 % 10 { 255 } else { 0 });
        write(&format!("{set}-images.idx3-ubyte"), &[count, 28, 28], pixels.collect());
        write(&format!("{set}-labels-idx1-ubyte"), &[count], (0..count).map(|at| (at % 10) as u8).collect());
    }
    let mnist = |model| run("mnist", &[folder.to_str().unwrap(), "--model", model, "--epochs", "6"], &[]);
    for model in ["mlp", "cnn"] {
        let row = "\n1:     0     2     0     0     0     0     0     0     0     0\n";
        assert_contains(&stdout(mnist(model)), &["\nepoch 6 loss ", row, "\ntest accuracy 100.00%\n"]);
    }
    write("t10k-labels-idx1-ubyte", &[20], vec![26; 20]);
    assert_contains(&failure(mnist("mlp")), &["t10k-labels-idx1-ubyte has the label 26"]);
    write("t10k-labels-idx1-ubyte", &[2], vec![0; 2]);
    assert_contains(&failure(mnist("mlp")), &["has 20 images", "has 2 labels"]);
}

#[test]
fn inspect_lists_tensors_and_their_values() {
    let inspect = |name: &str, flags: &[&str]| {
        run("inspect", &[&[fixture_file(name).to_str().unwrap()], flags].concat(), &[])
    };
    assert_eq!(stdout(inspect("deflated.npz", &[])), "a f32 [3]\nb i64 [1, 1]\n");
    assert_eq!(stdout(inspect("fortran.npy", &["--values"])), "fortran f32 [2, 3]\n1 3 5 2 4 6\n");
    assert_eq!(stdout(inspect("big_endian.npy", &["--values"])), "big_endian f32 [2]\n1.5 -2\n");
    assert_contains(
        &stdout(inspect("odd.npz", &["--values"])),
        &["\ntrue false\n", "\ntext <U2 [2]\n\ncomplex "],
    );
    assert_contains(&failure(inspect("pickle.pt", &[])), &["pickle.pt: it is a PyTorch"]);

    let header = br#"{"a\u001b[2J\nb":{"dtype":"F8_E4M3","shape":[0],"data_offsets":[0,0]}}"#;
    let path = file("escapes.safetensors", &[&(header.len() as u64).to_le_bytes()[..], header].concat());
    let output = run("inspect", &[&path, "--values"], &[]);
    assert_contains(&String::from_utf8_lossy(&output.stderr), &[r"`a\u{1b}[2J\nb` has"]);
    assert_eq!(stdout(output), "a\\u{1b}[2J\\nb f8_e4m3 [0]\n\n");
}

#[test]
fn xor_learns_from_its_own_config_or_another() {
    let answers = ["\n0 xor 0 = 0 ", "\n0 xor 1 = 1 ", "\n1 xor 0 = 1 ", "\n1 xor 1 = 0 "];
    assert_contains(&stdout(run("xor", &[], &[])), &answers);
    let own = include_str!("../../examples/xor/xor.toml");
    let misspelt = file("xor.toml", own.replace("tanh", "tahn").as_bytes());
    assert_contains(
        &failure(run("xor", &[&misspelt], &[])),
        &["xor.toml, line ", "`tahn`; the closest are `tanh`"],
    );
}

#[test]
fn plugin_trains_saves_and_reloads() {
    let path = folder("plugin").join("network");
    let printed = stdout(run("plugin", &[path.to_str().unwrap()], &[]));
    let number = |label: &str| -> f64 {
        printed.lines().find_map(|line| line.strip_prefix(label)).unwrap().parse().unwrap()
    };
    assert!(number("last loss ") < number("first loss ") / 20., "{printed}");
    assert_contains(
        &printed,
        &["outputs after reloading are identical", "no layer is registered as `gated`"],
    );
}

#[test]
fn diffusion_names_the_cause_of_bad_input_before_it_trains() {
    let picture = folder("diffusion-errors").join("samples.png");
    let cases: [(&[&str], &str); 3] = [
        (&["--output", "samples.txt"], "its name must end in .png"),
        (&["--output", "no-such-folder/samples.png"], "there is no such folder"),
        (&["no-such-folder", "--output", picture.to_str().unwrap()], "no-such-folder"),
    ];
    for (arguments, cause) in cases {
        assert_contains(&failure(run("diffusion", arguments, &[])), &[cause]);
    }
}

#[test]
fn diffusion_learns_and_writes_a_picture() {
    let picture = folder("diffusion").join("samples.png");
    let flags = "--steps 24 --batch-size 4 --log-interval 12 --grid 2 --sampling-steps 2 --output";
    let arguments: Vec<&str> = flags.split(' ').chain(picture.to_str()).collect();
    let printed = stdout(run("diffusion", &arguments, &[]));
    let loss = |step: usize| -> f64 {
        printed
            .lines()
            .find_map(|line| line.strip_prefix(&format!("step {step} loss ")))
            .unwrap()
            .parse()
            .unwrap()
    };
    // The noise and these images both have a mean square of about 1, which is what predicting zeros would cost.
    assert!(loss(24) < loss(12) && loss(24) < 0.75, "{printed}");
    let pixels = image::open(picture).unwrap().into_luma8();
    assert_eq!(pixels.dimensions(), (60, 60));
    assert!(pixels.iter().any(|&pixel| pixel < 64) && pixels.iter().any(|&pixel| pixel > 128));
}
