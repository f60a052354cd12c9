//! The examples, run as a user runs them.

use std::path::PathBuf;
use std::process::{Command, Output};

fn run(example: &str, arguments: &[&str], environment: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO"));
    command
        .args(["run", "--quiet", "--example", example])
        .args((!cfg!(debug_assertions)).then_some("--release"));
    command
        .arg("--")
        .args(arguments)
        .envs(environment.iter().copied())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap()
}

fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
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
        let output = run("tiny_lm", arguments, &[("SHAPEWISE_ISA", isa)]);
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && error.lines().count() == 1 && error.contains(cause),
            "{arguments:?}: {error}"
        );
    }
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
