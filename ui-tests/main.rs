//! Pins what the compiler says to each mistake. `TRYBUILD=overwrite cargo test --test ui` rewrites the pins.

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

/// Says so if it is not.
fn is_pinned_compiler() -> bool {
    let version = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .arg("--version")
        .output()
        .unwrap()
        .stdout;
    if !version.starts_with(PINNED_TO.as_bytes()) {
        // Written directly, since the test harness hides `eprintln!`.
        let note = format!("skipped the compile errors: their wording is pinned to {PINNED_TO}x\n");
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
    }
    version.starts_with(PINNED_TO.as_bytes())
}

#[test]
#[cfg(feature = "onnx")]
fn wrong_inputs_of_an_onnx_model_do_not_compile() {
    if !is_pinned_compiler() {
        return;
    }
    // The macro reads from the crate's folder, and the cases' crate is one that trybuild makes.
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).with_file_name("tests/trybuild/shapewise");
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["classifier.onnx", "encoder.onnx"] {
        std::fs::copy(format!("tests/fixtures/onnx/{name}"), folder.join(name)).unwrap();
    }
    trybuild::TestCases::new().compile_fail("ui-tests/onnx/*.rs");
}

#[test]
fn mistakes_do_not_compile() {
    if !is_pinned_compiler() {
        return;
    }
    // Without a passing case, trybuild runs `cargo check`, which proves that these need no build.
    trybuild::TestCases::new().compile_fail("ui-tests/check/*.rs");

    let build = trybuild::TestCases::new();
    build.pass("ui-tests/build/passes.rs");
    cases("ui-tests/build").iter().for_each(|case| build.compile_fail(case));
}

#[test]
fn each_mistake_gets_one_error_that_points_at_the_users_line() {
    for case in [cases("ui-tests/check"), cases("ui-tests/build"), cases("ui-tests/onnx")].concat() {
        let message = std::fs::read_to_string(case.with_extension("stderr")).unwrap();
        let name = case.file_name().unwrap().to_str().unwrap();
        let errors = message.lines().filter(|line| line.starts_with("error")).count();
        // These make two axes wrong, each in its own way.
        let is_double = ["broadcast_swapped.rs", "residual_padding_named.rs"].contains(&name);
        assert_eq!(errors, if is_double { 2 } else { 1 }, "{name}");
        assert!(message.lines().any(|line| line.contains("--> ui-tests") && line.contains(name)), "{name}");
    }
}
