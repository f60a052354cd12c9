//! Each mistake must fail to compile, and on one compiler its message is pinned.
//! `TRYBUILD=overwrite cargo test --test ui` rewrites the pins.

mod chains;

use std::path::PathBuf;
use std::process::Command;

/// Other compilers word and lay out their messages differently.
const PINNED_TO: &str = "rustc 1.95.";

fn cases(folder: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| {
            path.extension().is_some_and(|extension| extension == "rs") && !path.ends_with("passes.rs")
        })
        .collect()
}

fn is_pinned_compiler() -> bool {
    let rustc = std::env::var_os("RUSTC").unwrap_or("rustc".into());
    Command::new(rustc).arg("--version").output().unwrap().stdout.starts_with(PINNED_TO.as_bytes())
}

/// Runs the calling test again, in a process with the settings that trybuild takes from the environment. False in that process.
fn run_in_a_child(writes_messages: bool) -> bool {
    const CHILD: &str = "SHAPEWISE_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        return false;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(CHILD, "yes");
    // The library is built once more for the cases, and they compute next to nothing.
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    if writes_messages {
        command.env("TRYBUILD", "overwrite");
    }
    assert!(command.status().unwrap().success());
    true
}

/// Requires that each case in `folder` fails to compile, and with the pinned compiler that it says what is pinned.
/// Where one case `passes`, trybuild runs `cargo build`. Otherwise it runs `cargo check`, which proves that no build is needed.
fn assert_none_compiles(folder: &str, passes: Option<&str>) {
    let mut cases = cases(folder);
    assert!(!cases.is_empty());
    if !is_pinned_compiler() {
        // Their messages are written beside them, so copies stand in.
        let copies = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(folder);
        let _ = std::fs::remove_dir_all(&copies);
        std::fs::create_dir_all(&copies).unwrap();
        for case in &mut cases {
            let copy = copies.join(case.file_name().unwrap());
            std::fs::copy(&case, &copy).unwrap();
            *case = copy;
        }
    }
    let tests = trybuild::TestCases::new();
    passes.iter().for_each(|case| tests.pass(case));
    cases.iter().for_each(|case| tests.compile_fail(case));
    // This runs them.
    drop(tests);
    for case in cases {
        let message = std::fs::read_to_string(case.with_extension("stderr")).unwrap();
        let name = case.file_name().unwrap().to_str().unwrap();
        assert!(message.starts_with("error") && message.contains(name), "{name}: {message}");
    }
}

#[test]
#[cfg(feature = "onnx")]
fn wrong_inputs_of_an_onnx_model_do_not_compile() {
    if run_in_a_child(!is_pinned_compiler()) {
        return;
    }
    // The macro reads from the crate's folder, and the cases' crate is one that trybuild makes.
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).with_file_name("tests/trybuild/shapewise");
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["classifier.onnx", "encoder.onnx"] {
        std::fs::copy(format!("tests/fixtures/onnx/{name}"), folder.join(name)).unwrap();
    }
    assert_none_compiles("ui-tests/onnx", None);
}

#[test]
#[cfg(feature = "linalg")]
fn wrong_matrices_do_not_compile() {
    if run_in_a_child(!is_pinned_compiler()) {
        return;
    }
    assert_none_compiles("ui-tests/linalg", None);
}

#[test]
fn mistakes_do_not_compile() {
    if run_in_a_child(!is_pinned_compiler()) {
        return;
    }
    assert_none_compiles("ui-tests/check", None);
    assert_none_compiles("ui-tests/build", Some("ui-tests/build/passes.rs"));
}

#[test]
fn each_mistake_gets_one_error_that_points_at_the_users_line() {
    for case in ["ui-tests/check", "ui-tests/build", "ui-tests/linalg", "ui-tests/onnx"].map(cases).concat() {
        let message = std::fs::read_to_string(case.with_extension("stderr")).unwrap();
        let name = case.file_name().unwrap().to_str().unwrap();
        let errors = message.lines().filter(|line| line.starts_with("error")).count();
        // These make two axes wrong, each in its own way.
        let is_double = ["broadcast_swapped.rs", "residual_padding_named.rs"].contains(&name);
        assert_eq!(errors, if is_double { 2 } else { 1 }, "{name}");
        assert!(message.lines().any(|line| line.contains("--> ui-tests") && line.contains(name)), "{name}");
        // Only a signature of the user's own leaves the message to the compiler.
        let is_users_signature = ["return_type.rs", "return_formula.rs"].contains(&name);
        assert_eq!(message.contains("mismatched types"), is_users_signature, "{name}");
    }
}

#[test]
fn the_median_error_of_the_type_checker_has_at_most_14_lines() {
    let messages = cases("ui-tests/check")
        .into_iter()
        .map(|case| std::fs::read_to_string(case.with_extension("stderr")).unwrap());
    let mut lengths: Vec<usize> = messages
        .filter(|message| message.starts_with("error["))
        .map(|message| message.lines().count())
        .collect();
    lengths.sort_unstable();
    assert!(lengths[lengths.len() / 2] <= 14, "{lengths:?}");
}
